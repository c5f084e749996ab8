import pytest
import torch


def pytest_addoption(parser):
    # Known to pytest only when this folder is named on the command line.
    parser.addoption("--full", action="store_true", help="also run the Triton checks that take minutes")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "full: takes minutes; runs under `pytest tests/backends/triton --full`"
    )


def pytest_itemcollected(item):
    if torch.cuda.is_available():
        item.add_marker("gpu")
    if item.get_closest_marker("full") and not item.config.getoption("full", False):
        item.add_marker(pytest.mark.skip(reason="takes minutes; run pytest tests/backends/triton --full"))


@pytest.fixture(autouse=True)
def launches():
    """Without a GPU, kernels run in the strict interpreter, and this is the list of their launches."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        yield None
        return
    from tests.backends.triton.interpreter import strict_interpreter

    with strict_interpreter() as made:
        yield made


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"
