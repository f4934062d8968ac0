"""A published model's name begins with a prefix. The settings read this, and so depend on no front end."""

PREFIXES = ("timm", "hf", "torchvision")


def is_published(typed: str) -> bool:
    """Whether the text is a model's name, such as `timm:resnet18`, rather than a path."""
    return typed.startswith(tuple(f"{prefix}:" for prefix in PREFIXES))
