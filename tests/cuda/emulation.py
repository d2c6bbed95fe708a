"""GPUs for a machine without any. Tensors are computed on the CPU, and labelled with a GPU's number.

Once `install` has run, a labelled tensor says that it is on `cuda:N`, and is refused wherever CUDA
would refuse it: beside a tensor of another device, in NumPy, and in oneDNN's operators. It is also
refused if it is used before the stream or the copy that fills it has been waited for. Convolutions
round to TensorFloat-32 unless that is switched off.
A wait for the GPU raises under `torch.cuda.set_sync_debug_mode("error")`.
"""

import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partialmethod
from types import SimpleNamespace

import torch
import torch._dynamo  # It takes stock of torch.cuda when it is imported, so that must come first.
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU_COUNT = 2
MEMORY_BYTES = 8 << 30
CAPABILITY = (8, 6)
_WAITING = {"item", "tolist", "nonzero", "equal", "__bool__", "__float__", "__int__", "__index__"}
# Copies, and what torch's own optimizers and modules do with tensors that they have regrouped.
_MIXING = ("copy_", "__set__", "_has_compatible", "_fused_", "_foreach_", "_amp_")


class _Thread(threading.local):
    gpu = 0
    stream = None
    sync_debug_mode = "default"


_thread_state = _Thread()


class Stream:
    def __init__(self, device=None):
        self.unfinished = []

    def wait_stream(self, other):
        for label in other.unfinished:
            label.awaited = None
        other.unfinished.clear()


_default_stream = Stream()


class Event:
    def __init__(self, enable_timing=False):
        self.copies, self.time = [], None

    def record(self):
        self.copies, self.time = list(_default_stream.unfinished), time.perf_counter()

    def synchronize(self):
        Stream().wait_stream(SimpleNamespace(unfinished=self.copies))
        _default_stream.unfinished[:] = [c for c in _default_stream.unfinished if c.awaited]

    def elapsed_time(self, later):
        return 1000 * (later.time - self.time)


@dataclass
class _Label:
    gpu: int | None = None
    awaited: Stream | None = None


def _get_label(tensor):
    if tensor.is_mkldnn:
        return _Label()
    storage = tensor.untyped_storage()
    if not hasattr(storage, "label"):
        storage.label = _Label()
    return storage.label


def _list_tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _set_gpu(result, gpu):
    for tensor in _list_tensors(result) if gpu is not None else ():
        _get_label(tensor).gpu = gpu
    return result


def _get_gpu_index(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return None
    if (device.index or 0) >= GPU_COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return _thread_state.gpu if device.index is None else device.index


def _check_wait():
    if _thread_state.sync_debug_mode == "error":
        raise RuntimeError("called a synchronizing CUDA operation")


def _move_tensor(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    source = _get_label(tensor).gpu
    like = _list_tensors(args[:1])
    target = (
        _get_label(like[0]).gpu if like else source if device is None else _get_gpu_index(device)
    )
    options = {"copy": copy or source != target, "memory_format": layout or torch.preserve_format}
    result = _set_gpu(tensor.to(dtype or tensor.dtype, **options), target)
    stream = _thread_state.stream or _default_stream
    # Fused optimizers and gradient clipping see the real device, and move their scalars there.
    if (
        source != target
        and non_blocking
        and tensor.numel() > 1
        and (target is None or _thread_state.stream)
    ):
        _get_label(result).awaited = stream
        stream.unfinished.append(_get_label(result))
    elif source != target and not non_blocking and tensor.ndim:
        _check_wait()
    return result


def _round_to_tf32(tensor):
    """Drops 13 of the 23 bits of the fraction."""
    return (tensor.detach().view(torch.int32) >> 13 << 13).view(torch.float32)


def _uses_tf32():
    return torch.backends.cudnn.conv.fp32_precision == "tf32"


class _GpuMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        tensors = _list_tensors(args, kwargs)
        labels = [_get_label(tensor) for tensor in tensors]
        gpu = next((label.gpu for label in labels if label.gpu is not None), None)
        if name == "__get__":
            return self._get_attribute(function, args[0], gpu)
        if any(label.awaited not in (None, _thread_state.stream) for label in labels):
            raise RuntimeError(f"{name} reads a tensor whose copy has not been waited for")
        if name in ("to", "cpu", "cuda"):
            return (
                _move_tensor(*args, **kwargs)
                if name == "to"
                else _move_tensor(args[0], *args[1:] or [name])
            )
        if kwargs.get("device") is not None and name != "_parse_to":
            return self._create_tensor(function, args, kwargs, tensors)
        if name == "_foreach_norm":
            return _set_gpu(function(*args, **kwargs), gpu)
        if gpu is None or name.startswith(_MIXING):
            return function(*args, **kwargs)
        self._check(name, function, tensors, labels)
        if name in _WAITING:
            _check_wait()
        rounding = name == "conv2d" and _uses_tf32()
        if rounding and args[0].dtype == torch.float32 and not torch.is_grad_enabled():
            args = (*map(_round_to_tf32, args[:2]), *args[2:])
        return _set_gpu(function(*args, **kwargs), gpu)

    @staticmethod
    def _get_attribute(function, tensor, gpu):
        name = getattr(function.__self__, "__name__", "")
        if gpu is not None and name in ("device", "is_cuda", "is_cpu"):
            return torch.device("cuda", gpu) if name == "device" else name == "is_cuda"
        return _set_gpu(function(tensor), gpu)

    @staticmethod
    def _create_tensor(function, args, kwargs, tensors):
        gpu = _get_gpu_index(kwargs["device"])
        kwargs.pop("pin_memory", None)
        result = function(*args, **(kwargs if gpu is None else {**kwargs, "device": "cpu"}))
        moved = tensors and result is tensors[0] and _get_label(result).gpu != gpu
        return _set_gpu(result.clone() if moved else result, gpu)

    @staticmethod
    def _check(name, function, tensors, labels):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy. Use Tensor.cpu() first.")
        if "mkldnn" in str(function):
            raise NotImplementedError(f"{function} cannot run on the CUDA backend")
        # A GPU's operator takes single numbers from the CPU, and indices into its own tensors.
        indexed = name in ("__getitem__", "__setitem__") and labels[0].gpu is not None
        gpu_indices = {
            label.gpu
            for tensor, label in zip(tensors, labels)
            if label.gpu is not None or (tensor.ndim and not indexed)
        }
        if len(gpu_indices) > 1:
            raise RuntimeError(
                f"Expected all tensors to be on the same device in {name}: {gpu_indices}"
            )


@contextmanager
def _override_state(name, value):
    before = getattr(_thread_state, name)
    setattr(_thread_state, name, value)
    try:
        yield
    finally:
        setattr(_thread_state, name, before)


def _emulate_cuda():
    def properties(device=None):
        major, minor = CAPABILITY
        return SimpleNamespace(
            name="Emulated GPU", major=major, minor=minor, total_memory=MEMORY_BYTES
        )

    vars(torch.cuda).update(
        Event=Event,
        Stream=Stream,
        current_device=lambda: _thread_state.gpu,
        current_stream=lambda device=None: _thread_state.stream or _default_stream,
        device=lambda device: _override_state("gpu", _get_gpu_index(device)),
        default_stream=lambda device=None: None,
        device_of=lambda tensor: _override_state("gpu", tensor.device.index),
        mem_get_info=lambda device=None: (MEMORY_BYTES, MEMORY_BYTES),
        memory_allocated=lambda device=None: 0,
        memory_reserved=lambda device=None: 0,
        set_sync_debug_mode=lambda mode: setattr(_thread_state, "sync_debug_mode", mode),
        device_count=lambda: GPU_COUNT,
        get_arch_list=lambda: ["sm_75", "sm_86", "compute_120"],
        get_device_properties=properties,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        is_available=lambda: True,
        is_current_stream_capturing=lambda: False,
        max_memory_allocated=lambda device=None: 0,
        set_device=lambda device: setattr(_thread_state, "gpu", _get_gpu_index(device)),
        stream=lambda stream: _override_state("stream", stream),
        **dict.fromkeys(
            ("empty_cache", "manual_seed_all", "set_rng_state", "synchronize"), lambda *_: None
        ),
    )
    # Loaders then pin nothing, and optimizers ask no driver.
    vars(torch.accelerator).update(is_available=lambda: False, current_accelerator=lambda **_: None)
    torch.Tensor.pin_memory, torch.Tensor.record_stream = torch.Tensor.clone, lambda *_: None
    torch.cudnn_convolution_relu = lambda *args: torch.conv2d(*args).relu()
    torch.cudnn_convolution_add_relu = lambda inputs, weight, residual, alpha, *args: (
        torch.conv2d(inputs, weight, *args) + alpha * residual
    ).relu()
    autocast = torch.autocast.__init__
    torch.autocast.__init__ = lambda self, device_type, *a, **k: autocast(self, "cpu", *a, **k)


def _emulate_nccl():
    """Gloo stands in. It is refused what NCCL is: a tensor on the CPU, in the default group."""
    distributed, parallel = torch.distributed, torch.nn.parallel.DistributedDataParallel
    original_init_process_group, barrier, wrap = (
        distributed.init_process_group,
        distributed.barrier,
        parallel.__init__,
    )
    backends = []

    def init_process_group(backend, *args):
        backends.append(backend)
        original_init_process_group("gloo", *args)

    def require_gpu_tensor(collective):
        def checked(tensor, *args, group=None, **kwargs):
            if backends == ["nccl"] and group is None and not tensor.is_cuda:
                raise RuntimeError("No backend type associated with device type cpu")
            with torch._C.DisableTorchFunction():
                return collective(tensor, *args, group=group, **kwargs)

        return checked

    def distribute(self, module, device_ids=None, **kwargs):
        assert device_ids == [next(module.parameters()).device.index]
        with torch._C.DisableTorchFunction():
            wrap(self, module, **kwargs)

    distributed.init_process_group, parallel.__init__ = init_process_group, distribute
    distributed.get_backend = lambda group=None: "gloo" if group else backends[0]
    distributed.barrier = lambda *args, device_ids=None, **kwargs: barrier(*args, **kwargs)
    for name in ("broadcast", "all_reduce"):
        setattr(distributed, name, require_gpu_tensor(getattr(distributed, name)))


def install():
    """For the rest of this process, in every thread."""

    def run_on_gpus(thread, run):
        with _GpuMode():
            run(thread)

    _emulate_cuda()
    _emulate_nccl()
    threading.Thread.run = partialmethod(run_on_gpus, threading.Thread.run)
    _GpuMode().__enter__()
