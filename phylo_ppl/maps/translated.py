"""NEXUS files whose trees have numbers for tips, as phytools and ggtree need them."""

from collections.abc import Iterable, Iterator, Sequence

from phylo_ppl.data import quote_label
from phylo_ppl.io.writers import nexus_heading


def tip_numbers(num_tips: int) -> list[str]:
    """Return what stands for each tip in a tree."""
    return [str(tip + 1) for tip in range(num_tips)]


def translated_nexus(
    block: str, taxa: Sequence[str], newicks: Iterable[str], comment: str = ""
) -> Iterator[str]:
    """Yield the parts of a file with one block of rooted trees."""
    pairs = zip(tip_numbers(len(taxa)), map(quote_label, taxa), strict=True)
    table = ",\n".join(f"    {number} {taxon}" for number, taxon in pairs)
    yield f"{nexus_heading(taxa)}{comment}\nBEGIN {block};\n  TRANSLATE\n{table}\n  ;\n"
    for number, newick in enumerate(newicks, 1):
        yield f"  TREE tree_{number} = [&R] {newick}\n"
    yield "END;\n"
