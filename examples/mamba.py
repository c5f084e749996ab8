"""Change the recurrence of an unedited Mamba, fine-tune it, and load it again.

It first trains a small model on the bytes of Python's own documentation, in the place of a downloaded one.

python examples/mamba.py
"""

import tempfile
from pydoc_data.topics import topics

import torch
from transformers import MambaConfig, MambaForCausalLM

import layerswap as ls

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXT = torch.tensor([*"".join(topics.values()).encode()])
ROWS = TEXT[: len(TEXT) // 128 * 128].view(-1, 128)
HELD_OUT, TRAINING = ROWS[::100], ROWS[torch.arange(len(ROWS)) % 100 > 0]


@ls.ssm(params={"limit": ls.Param(init=1.0)})
def bounded_ssm(u, h, layer):
    """Mamba's step, with a state that saturates at a learned limit for each channel."""
    h = torch.exp(layer.dt * layer.A) * h + layer.dt * u * layer.B
    h = layer.limit * torch.tanh(h / layer.limit)
    return (h * layer.C).sum(), h


def loss_of(model, rows):
    return model(rows.to(DEVICE), labels=rows.to(DEVICE), use_cache=False).loss


def train(model, optimizer, steps):
    for _ in range(steps):
        loss_of(model.train(), TRAINING[torch.randint(len(TRAINING), (8,))]).backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def evaluate(model, title):
    loss = loss_of(model.eval(), HELD_OUT).item()
    print(f"{title:<28}held-out loss {loss:.3f}")
    return loss


def main(folder, steps=200):
    torch.manual_seed(0)
    model = MambaForCausalLM(MambaConfig(vocab_size=256, hidden_size=64, num_hidden_layers=2)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    ls.swap_layers(model, "state_space")  # the same maths, fused
    train(model, optimizer, steps)
    losses = [evaluate(model, "Trained with the stock scan")]

    ls.swap_layers(model, bounded_ssm, optimizer=optimizer)  # other maths, and the same weights
    losses.append(evaluate(model, "With the bounded state"))
    train(model, optimizer, steps // 2)
    losses.append(evaluate(model, "Fine-tuned"))

    model.save_pretrained(folder)  # the config names the formula
    model = MambaForCausalLM.from_pretrained(folder).to(DEVICE)
    losses.append(evaluate(model, "Loaded again"))
    tokens = model.generate(torch.tensor([[*b"The value of"]], device=DEVICE), max_new_tokens=40)
    print(bytes(tokens[0].tolist()), ls.report(model), sep="\n")
    return losses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
