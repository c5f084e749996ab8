from layerswap.errors import BackendError


def kernel_for(call):
    raise BackendError("not built yet")
