import pytest


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    """Write text or bytes to a scratch file and return its path."""
    folder = tmp_path_factory.mktemp("files")

    def save(content, name="sample"):
        path = folder / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture(scope="session")
def rows_of():
    """Show characters as {taxon: "cell cell ..."}."""

    def rows_of(data):
        table = data.to_pandas().fillna("?")
        return {taxon: " ".join(cells) for taxon, cells in table.iterrows()}

    return rows_of
