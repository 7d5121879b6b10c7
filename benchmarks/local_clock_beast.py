"""The random local clock beside BEAST 1: do the posteriors agree, and who samples faster?

Both get King & Lee's model on one simulated trait. Needs `beast-mcmc` on the PATH.
Run ``python benchmarks/local_clock_beast.py --tips 500 --states 3000000``.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import arviz as az
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from harness import measure

import phylo_ppl as pp

sys.path.append(str(Path(__file__).parents[1] / "models"))
from king_lee_2015_simulations import SHIFT_PRIORS, simulate

PRIOR_MEAN_RATE = 0.1

# The operators and their weights are BEAUti's, but for more weight on the frequencies.
XML = """<beast>
<taxa id="taxa">{taxa}</taxa>
<alignment id="alignment" dataType="binary">{sequences}</alignment>
<patterns id="patterns" strip="false"><alignment idref="alignment"/></patterns>
<newick id="start" usingDates="false">{newick}</newick>
<treeModel id="tree"><newick idref="start"/>
  <rootHeight><parameter id="height"/></rootHeight>
  <nodeHeights internalNodes="true"><parameter id="heights"/></nodeHeights></treeModel>
<randomLocalClockModel id="clock" ratesAreMultipliers="false"><treeModel idref="tree"/>
  <rates><parameter id="relative"/></rates>
  <rateIndicator><parameter id="changes"/></rateIndicator>
  <clockRate><parameter id="mean_rate" value="{mean_rate}" lower="0"/></clockRate>
</randomLocalClockModel>
<sumStatistic id="num_shifts" name="num_shifts" elementwise="true">
  <parameter idref="changes"/></sumStatistic>
<binarySubstitutionModel id="process"><frequencies><frequencyModel dataType="binary">
  <frequencies><parameter id="frequency" value="0.5 0.5" lower="0" upper="1"/></frequencies>
</frequencyModel></frequencies></binarySubstitutionModel>
<siteModel id="sites"><substitutionModel><binarySubstitutionModel idref="process"/>
</substitutionModel></siteModel>
<treeLikelihood id="likelihood"><patterns idref="patterns"/><treeModel idref="tree"/>
  <siteModel idref="sites"/><randomLocalClockModel idref="clock"/></treeLikelihood>
<operators id="operators">
  <scaleOperator scaleFactor="0.75" weight="3"><parameter idref="mean_rate"/></scaleOperator>
  <deltaExchange delta="0.1" weight="3"><parameter idref="frequency"/></deltaExchange>
  <scaleOperator scaleFactor="0.75" weight="15" ignoreBounds="true">
    <parameter idref="relative"/></scaleOperator>
  <bitFlipOperator weight="15"><parameter idref="changes"/></bitFlipOperator>
</operators>
<mcmc chainLength="{states}" autoOptimize="true">
  <joint id="joint"><prior>
    <exponentialPrior mean="1" offset="0"><statistic idref="num_shifts"/></exponentialPrior>
    <gammaPrior shape="0.5" scale="2" offset="0"><parameter idref="relative"/></gammaPrior>
    <exponentialPrior mean="{mean_rate}" offset="0"><parameter idref="mean_rate"/>
    </exponentialPrior></prior>
    <likelihood><treeLikelihood idref="likelihood"/></likelihood></joint>
  <operators idref="operators"/>
  <log logEvery="{every}" fileName="run.log"><sumStatistic idref="num_shifts"/>
    <parameter idref="frequency"/><parameter idref="mean_rate"/>
    <treeLikelihood idref="likelihood"/></log>
</mcmc></beast>"""


def run_beast(tree, trait, states, flags):
    """Return the draws after a tenth as burn-in, and the CPU seconds."""
    rows = list(zip(tree.tip_names, trait.tips(tree).argmax(1), strict=True))
    xml = XML.format(
        taxa="".join(f'<taxon id="{name}"/>' for name, _ in rows),
        sequences="".join(f'<sequence><taxon idref="{n}"/>{s}</sequence>' for n, s in rows),
        newick=tree.to_newick().removeprefix("[&R] "),
        mean_rate=PRIOR_MEAN_RATE,
        states=states,
        every=max(states // 20_000, 1),
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run.xml").write_text(xml)
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = ["beast-mcmc", "-seed", "1", "-threads", "0", *flags, "run.xml"]
        finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        if finished.returncode:
            sys.exit(f"BEAST failed:\n{finished.stdout[-2000:]}{finished.stderr[-2000:]}")
        log = pd.read_csv(Path(folder, "run.log"), sep="\t", comment="#")
    log = log[len(log) // 10 :]
    columns = log["num_shifts"], log["frequency2"] / log["frequency1"], log["mean_rate"]
    return quantities(
        *(column.to_numpy()[None] for column in (*columns, log["likelihood"]))
    ), seconds


def quantities(num_shifts, asymmetry, mean_rate, log_likelihood):
    return {
        "num_shifts": np.asarray(num_shifts, float),
        "log asymmetry": np.log(np.asarray(asymmetry)),
        "mean_rate": np.asarray(mean_rate),
        "log likelihood": np.asarray(log_likelihood),
    }


def summary(draws, seconds):
    rows = {name: (x.mean(), float(az.mcse(x)), float(az.ess(x))) for name, x in draws.items()}
    table = pd.DataFrame(rows, ["mean", "error", "ESS"]).T
    return table.assign(**{"ESS/s": table["ESS"] / seconds})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tips", type=int, default=500)
    parser.add_argument("--states", type=int, default=3_000_000, help="of BEAST's chain")
    parser.add_argument("--draws", type=int, default=4000, help="of each of our two chains")
    parser.add_argument("--beast-flags", default="-beagle_threading_off")
    options = parser.parse_args()

    tree, trait, _ = simulate("2 fast clade", np.random.default_rng(1), options.tips)
    priors = SHIFT_PRIORS | {"mean_rate": dist.Exponential(1 / PRIOR_MEAN_RATE)}
    model = pp.models.random_local_clock(root="stationary", priors=priors)

    def fit(draws):
        settings = {"num_chains": 2, "num_warmup": 400, "num_samples": draws, "seed": 1}
        return pp.fit(model, tree, trait, progress_bar=False, log_likelihood=False, **settings)

    first, again = measure(fit, options.draws), measure(fit, options.draws)
    posterior, stats = again.result.posterior, again.result.sample_stats
    sites = [posterior[name] for name in ("num_shifts", "asymmetry", "mean_rate")]
    ours = summary(quantities(*sites, stats["total_log_likelihood"]), again.cpu)
    draws, seconds = run_beast(tree, trait, options.states, options.beast_flags.split())
    theirs = summary(draws, seconds)

    table = pd.concat({"phylo_ppl": ours, "BEAST": theirs}, axis=1)
    table["", "errors apart"] = (ours["mean"] - theirs["mean"]) / np.hypot(ours.error, theirs.error)
    print(table.to_string(float_format="{:.4g}".format))
    ratio = ours["ESS/s"][:3].min() / theirs["ESS/s"][:3].min()
    print(f"CPU seconds: {again.cpu:.1f}, or {first.cpu:.1f} at first; BEAST {seconds:.1f}")
    print(
        f"Worst of the first three: {ratio:.0f}x, or {ratio * again.cpu / first.cpu:.0f}x at first"
    )


if __name__ == "__main__":
    main()
