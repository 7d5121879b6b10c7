import pytest

import phylo_ppl as pp


@pytest.fixture(scope="session")
def dated(data_dir):
    """For each published tree, the tree and the keywords that make it a higher-level one."""

    def richness(name, column):
        return pp.read_traits(data_dir / name)[column]

    whales = pp.read_tree(data_dir / "cetaceans/whale_tree.nwk")
    birds = pp.read_tree(data_dir / "bird_orders/bird_orders.nwk").rescale(1 / 0.207407)
    orders = richness("bird_orders/bird_orders_richness.csv", "n_species")
    butterflies = pp.read_tree(data_dir / "nymphalidae/mcc.tre")
    genera = richness("nymphalidae/supp_mat_03_richness.csv", "n.taxa")
    return {
        "whales": (whales, {}),
        "bird": (birds, {"richness": orders, "cutoff_age": 96.43}),
        "nymphalidae": (butterflies, {"richness": genera}),
    }
