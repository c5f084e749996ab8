import pytest
import torch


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
