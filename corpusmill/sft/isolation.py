"""Whether a model keeps the examples of a packed row apart."""

from typing import Any

_LENGTH = 8  # of each example


def packing_leaks(model: Any) -> bool:
    """True if a `transformers` model lets one packed example see another. It must then get no packed rows.

    It changes the first example of a row and looks at the logits of the second, with the batch that
    `PackedCollator()` makes. The model's weights and its training mode stay as they were.
    """
    import torch

    ids = torch.arange(3, 3 + 2 * _LENGTH, device=model.device)
    changed = torch.cat([ids[:_LENGTH] + 2 * _LENGTH, ids[_LENGTH:]])
    positions = torch.arange(_LENGTH, device=model.device).repeat(2)[None]
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            before, after = (
                model(input_ids=row[None], position_ids=positions, use_cache=False).logits[0, _LENGTH:]
                for row in (ids, changed)
            )
    except TypeError as error:
        if "position_ids" not in str(error):
            raise
        return True
    finally:
        model.train(was_training)
    return not torch.allclose(before, after, rtol=1e-4, atol=1e-5)
