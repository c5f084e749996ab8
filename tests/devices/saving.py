from unittest import mock

import torch


def save_from(devices, content, path, **options):
    """`torch.save`, with the storage of each tensor in `devices` tagged as if it were on that device."""
    tags = {tensor.untyped_storage().data_ptr(): device for tensor, device in devices}
    with mock.patch("torch.serialization.location_tag", lambda storage: tags.get(storage.data_ptr(), "cpu")):
        torch.save(content, path, **options)
    return path
