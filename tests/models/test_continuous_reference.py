"""Continuous traits on published data, against phylolm 2.6.5, ape 5.8-1 and phytools 2.5-2."""

import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose

import phylo_ppl as pp

FILES = {
    "anoles": ("anoles/anole_tree.nwk", "anoles/anole_data.csv"),
    "mammals": ("mammals/mammal_tree.nwk", "mammals/mammal_data.csv"),
    "primates": ("primates/primates_tree.nex", "primates/primates_cont_traits.nex"),
}
FAMILIES = {
    "BM": (pp.BrownianMotion, pp.models.brownian_motion, "brownian"),
    "OU": (pp.OrnsteinUhlenbeck, pp.models.ornstein_uhlenbeck, "ou"),
    "EB": (pp.EarlyBurst, pp.models.early_burst, "early_burst"),
    "lambda": (pp.PagelLambda, pp.models.pagel_lambda, "lambda"),
}


@pytest.fixture(scope="module")
def sets(data_dir):
    read = {
        name: pp.match(pp.read_tree(data_dir / tree), pp.read_traits(data_dir / table))
        for name, (tree, table) in FILES.items()
    }
    tree, table = read["mammals"]
    errors = np.where(table["bodyMass"] > 50, 0.1, 0.3)
    table = table.assign(x=np.log(table["bodyMass"]), y=np.log(table["homeRange"]), se=errors)
    uneven = tree.with_branch_lengths(np.sqrt(tree.branch_lengths))
    return read | {"mammals": (tree, table), "uneven mammals": (uneven, table)}


@pytest.mark.parametrize(
    ("name", "column", "error", "family", "parameters", "expected"),
    [
        ("anoles", "SVL", None, "BM", (0.02, 4), 4.956232747828238),
        ("anoles", "SVL", None, "OU", (0.03, 4.1, 0.25), -8.936442650014683),
        ("anoles", "SVL", None, "EB", (0.1, 4, -0.4), 5.554202262116064),
        ("anoles", "SVL", None, "lambda", (0.02, 4, 0.8), -3.1384435209886306),
        ("primates", "1", None, "BM", (0.006, 3), 50.943533600035664),
        ("primates", "1", None, "OU", (0.008, 3.2, 0.02), 39.721353048589265),
        ("primates", "1", None, "EB", (0.015, 3, -0.02), 44.72702884686885),
        ("primates", "1", None, "lambda", (0.004, 3, 0.97), 46.23609227797294),
        ("mammals", "y", "se", "BM", (0.2, 2.5), -102.65696077544554),
        ("mammals", "y", "se", "OU", (0.35, 2.2, 0.03), -97.60306513351397),
        ("primates", "4", None, "BM", (0.004, 1.3), 72.21664413352005),
        ("primates", "4", None, "OU", (0.008, 1.4, 0.1), 88.33544696497188),
        ("primates", "4", None, "lambda", (0.001, 1.3, 0.7), 96.30061731354093),
        ("uneven mammals", "x", None, "BM", (0.25, 4.5), -74.89769318535147),
        ("uneven mammals", "x", None, "OU", (0.4, 4.2, 0.08), -77.06721152277676),
        ("uneven mammals", "x", None, "EB", (0.5, 4.5, -0.06), -74.99564935664571),
        ("uneven mammals", "x", None, "lambda", (0.25, 4.5, 0.85), -79.8674679408681),
    ],
)
def test_likelihoods(sets, name, column, error, family, parameters, expected):
    tree, table = sets[name]
    trait = FAMILIES[family][0](tree, *parameters, error=table[error] if error else 0)
    assert_allclose(trait.log_prob(table[column]), expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "column", "family", "log_likelihood", "estimates"),
    [
        ("mammals", "y", "BM", -102.48160996142185, {"sigma2": 0.2386696, "root": 2.54600093}),
        (
            "mammals",
            "y",
            "OU",
            -96.5540247683319,
            {"sigma2": 0.49432365, "root": 2.52902997, "alpha": 0.06291984},
        ),
        (
            "mammals",
            "y",
            "lambda",
            -100.81308162358104,
            {"sigma2": 0.06308548, "root": 2.70163467, "lambda": 0.41598157},
        ),
        ("anoles", "SVL", "BM", 5.256120741446104, {"sigma2": 0.01822336, "root": 4.05350706}),
        (
            "anoles",
            "SVL",
            "EB",
            6.617709564602672,
            {"sigma2": 0.04702193, "root": 4.05480529, "rate_change": -0.22066796},
        ),
    ],
)
def test_maximum_likelihood(sets, name, column, family, log_likelihood, estimates):
    _, model, residuals = FAMILIES[family]
    general = pp.maximum_likelihood(model(column), *sets[name])
    profiled = pp.models.pgls(
        *sets[name], f"{column} ~ 1", residuals=residuals
    ).maximum_likelihood()
    found = profiled.parameters | {"root": profiled.coefficients["estimate"].item()}
    assert_allclose([general.log_likelihood, profiled.log_likelihood], log_likelihood, 0, 1e-5)
    for site, expected in estimates.items():
        assert_allclose([general[site].item(), found[site]], expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "fixed", "log_likelihood", "expected"),
    [
        (
            "BM",
            None,
            -84.4952164086,
            [-3.2785246311, 1.2615761908, 1.4261387307, 0.1767717225, 0.1145420118],
        ),
        (
            "lambda",
            0.7,
            -84.5069268486,
            [-2.4160074967, 1.1005684735, 0.9869655824, 0.1636821501, 0.0446796472, 0.7],
        ),
        (
            "OU",
            0.03,
            -83.6390910836,
            [-1.9459381918, 0.9971993987, 0.8948124255, 0.1666583453, 0.1923574357, 0.03],
        ),
        (
            "lambda",
            None,
            -83.8726080994,
            [-2.9747128751, 1.2050192651, 1.1615150427, 0.1714667116, 0.0658838831, 0.8925838572],
        ),
        (
            "OU",
            None,
            -83.2622061502,
            [-2.5838145698, 1.1249537559, 1.0294780213, 0.1723709643, 0.1509479768, 0.0163526875],
        ),
    ],
)
def test_pgls(sets, family, fixed, log_likelihood, expected):
    """`expected` is the intercept and slope, their errors, sigma2, and lambda or alpha."""
    model = pp.models.pgls(
        *sets["mammals"],
        "log(homeRange) ~ log(bodyMass)",
        residuals=FAMILIES[family][2],
        fixed=fixed,
    )
    best = model.maximum_likelihood()
    table = best.coefficients
    found = [*table["estimate"], *table["standard_error"], *best.parameters.values()]
    is_searched = fixed is None and family != "BM"
    assert_allclose(best.log_likelihood, log_likelihood, 0, 1e-5 if is_searched else 1e-7)
    assert_allclose(found, expected, *((2e-3, 0) if is_searched else (0, 1e-7)))


# The tips whose ancestor has the contrast, the contrasts of x and y, and the variance.
CONTRASTS = [
    ("U._maritimus", "T._bairdii", -0.39166396217, 0.02562976686, 46.61166837641),
    ("U._maritimus", "H._hyaena", -0.17163258934, -0.28077095286, 64.62048718756),
    ("U._maritimus", "C._lupus", 0.11915748818, -0.03098463592, 68.8569575084),
    ("U._maritimus", "N._narica", 0.41814553868, 0.50099961324, 66.31313131313),
    ("U._maritimus", "U._americanus", 0.33876576366, 0.18124856087, 9),
    ("U._maritimus", "U._arctos", 0.02654119032, 0.16685394718, 4),
    ("N._narica", "M._mephitis", 0.00427956809, -0.0424418836, 49.5),
    ("N._narica", "P._lotor", -0.14682632521, -0.02600597009, 10),
    ("M._mephitis", "M._meles", -0.24265964762, 0.16689755162, 40),
    ("C._lupus", "V._fulva", 0.16463086485, 0.27322842941, 13.38961038961),
    ("C._lupus", "U._cinereoargenteus", 0.36421845484, 0.95318411893, 14.4375),
    ("C._lupus", "C._aureus", 0.27417364817, 0.79939334838, 10.10526315789),
    ("C._lupus", "L._pictus", 0.03674837414, -0.23663426984, 4.75),
    ("C._lupus", "C._latrans", 0.43653365536, 0.67330590914, 5),
    ("H._hyaena", "A._jubatus", -0.11529410541, -0.00756845108, 44.57224334601),
    ("H._hyaena", "C._crocuta", -0.2096089917, 0.57245259428, 10),
    ("A._jubatus", "P._pardus", -0.14208702616, -0.02062553269, 16.4375),
    ("P._pardus", "P._tigris", -0.55304107878, -0.85457295354, 4),
    ("P._tigris", "P._leo", 0.01641561609, -0.61053361884, 4),
    ("T._bairdii", "L._guanicoe", 0.10411827763, -0.01627430511, 66.2453450608),
    ("T._bairdii", "E._hemionus", 0.10781573546, -0.2608112444, 80.80748663102),
    ("T._bairdii", "C._simum", -0.18863656044, -0.16834272745, 93.5),
    ("C._simum", "D._bicornis", 0.10018114726, -0.16721921865, 26),
    ("E._hemionus", "E._caballus", -0.10867734185, -0.16715256185, 11),
    ("E._caballus", "E._burchelli", 0.11499305857, -0.57516504592, 12),
    ("L._guanicoe", "G._camelopardalis", 0.0300813424, -0.13281899894, 59.63619516589),
    ("L._guanicoe", "C._dromedarius", -0.29682516988, -0.89557909305, 35),
    ("G._camelopardalis", "S._caffer", 0.42423890724, 0.34698034999, 23.85912663153),
    ("S._caffer", "A._americana", 0.17467000231, 0.29720223972, 12.54577572777),
    ("S._caffer", "G._granti", 0.61117696367, 0.7465768737, 15.74993852619),
    ("S._caffer", "T._oryx", 0.06264269794, 0.07610024294, 33),
    ("S._caffer", "B._bison", -0.07446330618, 0.00825210964, 20),
    ("G._granti", "O._americanus", -0.50642256332, -0.7212065641, 15.4357273887),
    ("G._granti", "M._kirki", 0.46686415205, 1.23697567021, 18.1568627451),
    ("G._granti", "A._cervicapra", -0.0130352668, 0.12880262693, 12.75),
    ("G._granti", "G._thomsonii", 0.4985276302, 0.5939110382, 5),
    ("O._americanus", "H._equinus", -0.07722966849, 0.00471820408, 23.06925306351),
    ("O._americanus", "O._canadensis", 0.10223052197, 0.16341587882, 8),
    ("H._equinus", "A._melampus", 0.19076821985, 0.62054795773, 13.65763888889),
    ("A._melampus", "C._taurinus", -0.3564294141, -0.36169566549, 9.72972972973),
    ("C._taurinus", "D._lunatus", 0.15952743099, 1.02536979262, 9.25),
    ("D._lunatus", "A._buselaphus", -0.01705392156, -0.31030148171, 7),
    ("A._americana", "C._canadensis", -0.17261385289, 0.07036925893, 32.05652048748),
    ("C._canadensis", "A._alces", -0.01519233293, -0.22182658531, 16.38522012579),
    ("C._canadensis", "D._dama", 0.59978539848, 0.81217787378, 8),
    ("A._alces", "R._tarandus", 0.54363400085, 0.2471720625, 8.36842105263),
    ("R._tarandus", "O._virginianus", 0.14003342559, 0.82443056139, 9.5),
    ("O._virginianus", "O._hemionus", -0.18456464588, -0.26472276253, 2),
]


def test_contrasts(sets):
    tree, table = sets["mammals"]
    contrasts = pp.independent_contrasts(tree, table[["x", "y"]])
    assert len(contrasts.values) == len(CONTRASTS)
    for first, second, x, y, variance in CONTRASTS:
        node = tree.mrca(first, second)
        sign = 1 if tree.clade_mask(tree.last_child[node])[tree.tip_index(second)] else -1
        assert_allclose(sign * contrasts.values.loc[node], [x, y], 0, 1e-9)
        assert_allclose(contrasts.variances[node], variance, 0, 1e-9)
    slope = contrasts.regression("y", "x").loc["x", ["estimate", "standard_error"]]
    assert_allclose(slope, [1.2615761907581013, 0.17677172252373874], 0, 1e-9)


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("anoles", "SVL", 1.6952555084043106),
        ("mammals", "x", 0.5732330108944135),
        ("mammals", "y", 0.2568045143363107),
        ("primates", "1", 1.561550441603866),
    ],
)
def test_blombergs_k(sets, name, column, expected):
    tree, table = sets[name]
    assert_allclose(pp.phylogenetic_signal(tree, table[column])["K"], expected, 0, 1e-8)


@pytest.mark.parametrize(
    ("name", "column", "sigma2", "nodes"),
    [
        (
            "mammals",
            "x",
            0.07961523908048776,
            [
                ("U._maritimus", "T._bairdii", 4.6168638941, 0.911919236),
                ("U._maritimus", "H._hyaena", 3.9284533159, 0.79075815),
                ("U._maritimus", "N._narica", 3.3720807092, 0.7511023626),
                ("T._bairdii", "E._hemionus", 5.299692165, 0.8758405669),
                ("C._taurinus", "D._lunatus", 4.873584665, 0.1179701618),
            ],
        ),
        (
            "primates",
            "4",
            0.0031713040412183428,
            [
                ("Homo_sapiens", "Lemur_catta", 1.330661883, 0.0353376386),
                ("Lemur_catta", "Galago_senegalensis", 1.3091482816, 0.0323953721),
                ("Homo_sapiens", "Tarsius_syrichta", 1.3347161789, 0.0332329948),
                ("Lemur_catta", "Microcebus_murinus", 1.3147680658, 0.0184558757),
                ("Homo_sapiens", "Pongo_pygmaeus", 1.7084626045, 0.0141773582),
            ],
        ),
    ],
)
def test_ancestral_values(sets, name, column, sigma2, nodes):
    """phytools' fastAnc has a flat prior on the root, and sigma2 from the contrasts."""
    tree, table = sets[name]
    assert_allclose((pp.independent_contrasts(tree, table[column])[column] ** 2).mean(), sigma2)
    model = numpyro.handlers.condition(pp.models.brownian_motion(column), {"sigma2": sigma2})
    values = pp.ancestral_states(model, pp.maximum_likelihood(model, tree, table))
    for first, second, mean, variance in nodes:
        found = values.sel(node=tree.mrca(first, second)).to_series()
        assert_allclose([found["mean"], found["sd"] ** 2], [mean, variance], 0, 1e-7)
        assert_allclose(found["upper"] - found["mean"], 1.959964 * found["sd"])
