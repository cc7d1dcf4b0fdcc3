"""CUDA's rules for ATen operators: which inputs may meet, and what each call costs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from emulated_gpu.machine import HOST, UNDECIDED, is_gpu

_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_FREE |= {"_local_scalar_dense", "lift_fresh", "resize_", "unsqueeze_", "squeeze_", "transpose_"}
# The host needs their value, their size or their error code before it can go on.
_WAITING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"}
_WAITING |= {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "addmm_", "baddbmm_"}
_ON_LISTS = ("_foreach_", "_fused_adam", "_fused_sgd", "_amp_foreach_")


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


class OperatorRules(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        with torch._C.DisableTorchFunction():
            if name == "set_" or (operator.is_view and name != "lift_fresh"):
                return operator(*args, **kwargs)
            if name == "copy_":
                self._copy(*args, **kwargs)
                return operator(*args, **kwargs)
            if name.startswith(_ON_LISTS):
                return self._on_lists(operator, name, args, kwargs)
            return self._run(operator, name, args, kwargs)

    def _copy(self, target, source, non_blocking=False):
        to, origin = self.machine.place(target), self.machine.place(source)
        if to == UNDECIDED:
            self.machine.put(target, to := origin)
        if is_gpu(to) and (origin in (to, UNDECIDED) or not source.ndim):
            self.machine.launch("copy_", to)
        else:
            self.machine.transfer(origin, to, not non_blocking)

    def _run(self, operator, name, args, kwargs):
        machine, inputs = self.machine, list(tensors_in((*args, *kwargs.values())))
        if name in _INDEXING and is_gpu(machine.place(args[0])):
            inputs = [args[0], *tensors_in(args[2:]), *self._indices_on_gpus(args[0], args[1])]
        if name == "lift_fresh" or not inputs:
            place = machine.creating_on
        else:
            place = self._shared_place(name, inputs, args[0] if name.endswith("_") else None)
        if is_gpu(place):
            if operator.namespace == "mkldnn":
                raise RuntimeError(f"{operator} has no CUDA kernel")
            if name in _PRODUCTS:
                args = self._factors(args)
            if name not in _FREE:
                machine.launch(name, place)
            machine.counts.syncs += name in _WAITING
        if name in ("mm", "bmm") and not kwargs and {one.dtype for one in inputs} == {torch.half}:
            # A GPU sums in fp32 too, and most CPUs are very slow at fp16.
            result = operator(*(one.float() for one in args)).half()
        else:
            result = operator(*args, **kwargs)
        for tensor in tensors_in([result]):
            machine.put(tensor, place)
        return result

    def _indices_on_gpus(self, tensor, indices):
        """CUDA uploads the indices that lie on the host, and has to count a mask's entries."""
        machine = self.machine
        for index in tensors_in(indices):
            if machine.place(index) == HOST:
                machine.transfer(HOST, machine.place(tensor))
            else:
                machine.counts.syncs += index.dtype == torch.bool
                yield index

    def _shared_place(self, name, inputs, written=None):
        """A scalar on the host may be read together with anything."""
        every = [(self.machine.place(one), one) for one in inputs]
        places = {at for at, one in every if at != HOST or one.ndim or one is written}
        if len(decided := places - {UNDECIDED}) > 1:
            found = " and ".join(sorted(f"cuda:{at}" if is_gpu(at) else at for at in decided))
            raise RuntimeError(f"Expected all tensors to be on the same device: {name} got {found}")
        return next(iter(decided or places), HOST)

    def _factors(self, args):
        *others, left, right = args
        if left.dtype == torch.bfloat16 and not self.machine.bf16:
            raise RuntimeError("This GPU cannot multiply in bf16")
        if not (left.is_floating_point() or left.is_complex()):
            raise RuntimeError(f"CUDA cannot multiply matrices of {left.dtype}")
        if left.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            return (*others, _as_tf32(left), _as_tf32(right))
        return args

    def _on_lists(self, operator, name, args, kwargs):
        """One launch serves the tensors of one GPU. Over several, torch takes them one by one."""
        machine = self.machine
        lists = [x for x in args if isinstance(x, list) and x and isinstance(x[0], torch.Tensor)]
        shared = [one for one in (*args, *kwargs.values()) if isinstance(one, torch.Tensor)]
        rows = list(zip(*lists, strict=True))
        if name == "_foreach_copy_":
            for target, source in rows:
                machine.transfer(machine.place(source), machine.place(target))
            rows = [row[:1] for row in rows]
        places = [self._shared_place(name, [*row, *shared], row[0]) for row in rows]
        if name.startswith("_fused_adam") and is_gpu(places[0]):
            _require_one_layout(rows, places)
        for place in filter(is_gpu, places if len(set(places)) > 1 else places[:1]):
            machine.launch(name, place)
        result = operator(*args, **kwargs)
        for tensor, place in zip(result or (), places, strict=False):
            machine.put(tensor, place)
        return result


def _as_tf32(tensor):
    """Rounded to ten bits of mantissa."""
    return ((tensor.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def _require_one_layout(rows, places):
    """The CUDA kernel walks a weight, its gradient and its moments as flat memory."""

    def layout(tensor):
        steps = zip(tensor.stride(), tensor.shape, strict=True)
        return tensor.dtype, tuple(step for step, size in steps if size > 1)

    if len(set(places)) > 1 or any(len(set(map(layout, row[:4]))) > 1 for row in rows):
        raise RuntimeError("Fused Adam needs tensors of the same dtype, device and layout")
