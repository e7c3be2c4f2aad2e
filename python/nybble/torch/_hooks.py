"""What users and libraries attach to a module, and a replacement of it would lose."""

from types import MethodType

from torch.nn import Module

from nybble import Error


def is_altered(module: Module) -> bool:
    """True if calling the module does more than its class's `forward`."""
    # Whoever removes a wrapper tends to leave the class's method in its place.
    forward = module.__dict__.get("forward")
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or (forward is not None and forward != MethodType(type(module).forward, module))
    )


def refuse_altered(name: str, layer: Module) -> None:
    if hasattr(layer, "_hf_hook"):
        raise Error(
            f"layer {name!r} has a hook of accelerate's, which its replacement would lose; "
            "expected a model on one device, without a device_map that splits or offloads it"
        )
    if is_altered(layer):
        raise Error(
            f"layer {name!r} has a hook or a forward of its own, which its replacement would lose; "
            "attach that afterwards, or name the layer in keep_float"
        )
