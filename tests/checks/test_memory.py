import torch

from layerswap.checks.memory import peak_bytes


def test_peak_bytes_counts_what_is_alive_at_once(capfd):
    held = torch.empty(5000)

    def run():
        first = torch.empty(1000)
        del first
        return held, torch.empty(2000), torch.empty(500)

    assert peak_bytes(run) == 4 * 2500
    assert not capfd.readouterr().err
