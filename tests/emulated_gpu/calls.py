"""Answers the Python calls that name, read or change a device, so that ATen sees only the CPU."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from emulated_gpu.machine import HOST, UNDECIDED, is_gpu
from emulated_gpu.operators import tensors_in

_PROPERTIES = {
    Tensor.device.__get__: lambda gpu: torch.device("cuda", gpu),
    Tensor.is_cuda.__get__: lambda _: True,
    Tensor.is_cpu.__get__: lambda _: False,
    Tensor.get_device: lambda gpu: gpu,
}
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, machine, target, blocking):
        context.machine, context.source = machine, machine.place(tensor)
        machine.transfer(context.source, target, blocking)
        with torch._C._DisableTorchDispatch():
            moved = tensor.clone()
        machine.put(moved, target)
        return moved

    @staticmethod
    def backward(context, gradient):
        return _Transfer.apply(gradient, context.machine, context.source, True), None, None, None


class DeviceCalls(TorchFunctionMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        machine, kwargs = self.machine, dict(kwargs or {})
        places = [machine.place(one) for one in tensors_in((*args, *kwargs.values()))]
        place = next(filter(is_gpu, places), UNDECIDED if UNDECIDED in places else HOST)
        if function in _PROPERTIES and is_gpu(place):
            return _PROPERTIES[function](place)
        if function is torch.device and args and isinstance(args[0], int):
            return torch.device("cuda", args[0])
        if function is torch._C._nn._parse_to:
            return _parse_to(*args, **kwargs)
        if function is Tensor.to:
            return self._to(*args, **kwargs)
        if function is Tensor.cpu:
            return self._to(args[0], "cpu")
        if function is Tensor.cuda:
            return self._to(args[0], torch.device("cuda", machine.named(*args[1:2])))
        if function is Tensor.pin_memory:
            if is_gpu(place):
                raise RuntimeError("Only dense CPU tensors can be pinned")
            return args[0].clone()
        if is_gpu(place):
            args = self._on_gpu(function, place, args, kwargs)
        return self._create(function, place, args, kwargs)

    def _on_gpu(self, function, gpu, args, kwargs):
        if function in (Tensor.numpy, Tensor.__array__):
            if not kwargs.get("force"):
                raise TypeError(f"can't convert cuda:{gpu} device type tensor to numpy")
            self.machine.transfer(gpu, HOST)
        elif function is Tensor.tolist:
            self.machine.transfer(gpu, HOST)
        elif function is torch.nn.functional.scaled_dot_product_attention:
            self.machine.counts.attention[self._attention_kernel(*args, **kwargs)] += 1
        elif function is torch.histc:  # takes integers only on CUDA
            return args[0].float(), *args[1:]
        return args

    def _create(self, function, place, args, kwargs):
        """Call `function`, with whatever it makes from nothing in the place that CUDA would use."""
        machine, device = self.machine, kwargs.get("device")
        kwargs.pop("pin_memory", None)
        if device is not None and is_gpu(place := machine.named(device)):
            kwargs["device"] = "cpu"
        generator = kwargs.get("generator")
        if generator is not None and is_gpu(place) != (generator.device.type == "cuda"):
            raise RuntimeError(f"A generator on {generator.device} cannot fill a tensor elsewhere")
        uploaded = function in _FROM_DATA and is_gpu(place)
        with machine.creating(HOST if uploaded else place):
            result = function(*args, **kwargs)
        if uploaded:
            return self._move(result, place)
        if device is not None and isinstance(result, Tensor):
            machine.put(result, place)
        return result

    def _to(self, tensor, *args, copy=False, memory_format=torch.preserve_format, **kwargs):
        device, dtype, non_blocking, _ = _parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            target = self.machine.place(args[0])
        else:
            target = self.machine.place(tensor) if device is None else self.machine.named(device)
        real = "cpu" if device is not None and device.type == "cuda" else device
        cast = tensor.to(real, dtype, copy=copy, memory_format=memory_format)
        return self._move(cast, target, not non_blocking)

    def _move(self, tensor, target, blocking=True):
        places = {target, self.machine.place(tensor)}
        if tensor.is_meta or len(places) == 1 or target == UNDECIDED:
            return tensor
        return _Transfer.apply(tensor, self.machine, target, blocking)

    def _attention_kernel(self, query, key, value, attn_mask=None, *_, **__):
        """torch's order of preference, on an H100 or, without bf16, on a T4."""
        backends, width = torch.backends.cuda, query.shape[-1]
        half = query.element_size() == 2 or torch.is_autocast_enabled("cpu")
        modern = half and self.machine.bf16 and width <= 256
        if modern and backends.cudnn_sdp_enabled() and width % 8 == 0:
            return "cudnn"
        if modern and backends.flash_sdp_enabled() and attn_mask is None:
            return "flash"
        dense = query.shape[:-2] == key.shape[:-2] and width % (8 if half else 4) == 0
        return "efficient" if dense and backends.mem_efficient_sdp_enabled() else "math"


def _parse_to(*args, **kwargs):
    """A bare index means a GPU, which a build of torch without any cannot know."""
    if args and isinstance(args[0], int):
        args = torch.device("cuda", args[0]), *args[1:]
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = torch.device("cuda", kwargs["device"])
    return torch._C._nn._parse_to(*args, **kwargs)
