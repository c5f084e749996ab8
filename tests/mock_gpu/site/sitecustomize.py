"""Python imports this as it starts, so a program's worker processes get the mock GPU too."""

from tests.mock_gpu import aten, gpu

gpu.install()
aten.install()
