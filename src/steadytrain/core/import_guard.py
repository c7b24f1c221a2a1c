"""diffusers imports bitsandbytes and torchao whenever they are installed. Keep that off the Hub and the terminal."""

import logging
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class WithoutHubKernel(SourceFileLoader):
    """On some CPUs bitsandbytes would fetch a kernel, with no time limit. Without `kernels` it uses its own."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "bitsandbytes.backends.cpu.ops" else None
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        logging.getLogger(self.name).addFilter(lambda record: "kernels-community" not in record.getMessage())
        kernels = sys.modules.get("kernels")
        sys.modules["kernels"] = None  # type: ignore[assignment]
        try:
            super().exec_module(module)
        finally:
            del sys.modules["kernels"]
            if kernels:
                sys.modules["kernels"] = kernels


def hush_torchao() -> None:
    """These notices concern parts of torchao that nothing here uses."""
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: "is an Enum subclass" not in record.getMessage())
    quantizer = logging.getLogger("diffusers.quantizers.torchao.torchao_quantizer")
    quantizer.addFilter(lambda record: "`torchao` Tensor objects" not in record.getMessage())
