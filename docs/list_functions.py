"""Prints functions.md, from the registry of rules."""

import sys

from torch_ragged.tensor.registry import FAMILIES


def page() -> str:
    lines = [
        "# Supported functions",
        "",
        "What a [RaggedTensor](tensor.md) supports, as functions of `torch`, `torch.nn.functional`, `torch.special` or",
        "`torch.linalg` and as methods. Python's operators work too. `make docs` writes this page.",
        "",
        "| Family | Functions |",
        "|---|---|",
    ]
    for module, names in sorted(FAMILIES.items()):
        shown = sorted(
            name for name in names if not name.startswith("_") and name.removesuffix("_") not in names - {name}
        )
        if shown:
            lines.append(
                f"| {sys.modules[module].__doc__.splitlines()[0]} | {', '.join(f'`{name}`' for name in shown)} |"
            )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
