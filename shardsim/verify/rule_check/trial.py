"""Puts claims to the test: every device's blocks go through the function, with no mesh and no collective."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from shardsim.layout.axes import Shape
from shardsim.layout.tensor import Tensor
from shardsim.rules.op import Op
from shardsim.runtime.executor import DeviceBlock
from shardsim.verify.rule_check import blocks
from shardsim.verify.rule_check.cases import Case, elements
from shardsim.verify.rule_check.function import Outcome, Request, evaluate, summary
from shardsim.verify.rule_check.layouts import Claim, every_tensor

Computed = dict[int, Outcome]
"""By mesh position."""

_CLAIMS_PER_COMPILE = 96
_ELEMENTS_PER_COMPILE = 2**23


@dataclass
class Trial:
    function: Callable[..., Any]
    is_jax: bool
    is_padded: bool
    op_at: Callable[[Case], Op] | None = None
    """If given, the op's kernel does the work on blocks."""
    realigns: bool = False
    """Results are moved into place along the op's shifted factors, as the strict policy does."""

    def compute(self, claims: Sequence[tuple[Case, Claim]]) -> Iterator[Computed]:
        held = max((elements(case.operands) * claim.mesh.size for case, claim in claims), default=1)
        step = max(1, min(_CLAIMS_PER_COMPILE, _ELEMENTS_PER_COMPILE // held))
        for start in range(0, len(claims), step):
            batch = [self._requests(*pair) for pair in claims[start : start + step]]
            outcomes = iter(evaluate([r for requests in batch for r in requests.values()], self.is_jax))
            yield from ({position: next(outcomes) for position in requests} for requests in batch)

    def _requests(self, case: Case, claim: Claim) -> dict[int, Request]:
        cuts = (blocks.cut(claim, index, array, self.is_padded) for index, array in enumerate(case.arrays))
        working = {at: arrays for at, arrays in enumerate(zip(*cuts)) if all(x.size for x in arrays)}
        if self.op_at is None:
            return {at: Request(self.function, arrays) for at, arrays in working.items()}
        op, tensors = self.op_at(case), (*claim.inputs, *claim.outputs)

        def kernel(position: Any, *operands: Any) -> Any:
            assert op.kernel
            shapes, layouts = [y.local_shape for y in claim.outputs], [x.layout for x in tensors]
            return op.kernel(
                DeviceBlock(op, shapes, layouts, claim.outputs[0].owed, claim.mesh, position), *operands
            )

        draws = len(case.arrays[0])
        return {
            at: Request(kernel, (np.full(draws, at, np.int32), *arrays)) for at, arrays in working.items()
        }

    def fault(self, case: Case, claim: Claim, computed: Computed) -> str | None:
        for position, outcome in computed.items():
            if isinstance(outcome, Exception):
                return f"on the blocks of device {position}, the function raises {summary(outcome)}"
            if len(outcome) != len(claim.outputs):
                return f"device {position} computes {len(outcome)} outputs, not {len(claim.outputs)}"
        for index, tensor in enumerate(claim.outputs):
            if cause := self._fault_of(case, index, tensor, computed):
                return f"in output {index}, {cause}"
        return None

    def amended(self, case: Case, claim: Claim, computed: Computed) -> Claim | None:
        """The claim with the output layouts that the blocks really have, if they have any."""
        if any(isinstance(y, Exception) or len(y) != len(case.results) for y in computed.values()):
            return None
        outputs = []
        for index, kind in enumerate(case.results):
            reductions = ["or", "and", "xor"] if kind.dtype == jnp.bool_ else list(blocks.COMBINE)
            tensors = every_tensor(kind, claim.mesh, reductions)
            found = next((y for y in tensors if not self._fault_of(case, index, y, computed)), None)
            if found is None:
                return None
            outputs.append(found)
        return claim._replace(outputs=tuple(outputs))

    def _fault_of(self, case: Case, index: int, tensor: Tensor, computed: Any) -> str | None:
        made = {position: outcome[index] for position, outcome in computed.items()}
        padded = self._block_shape(case, index, tensor) if self.is_padded else None
        return blocks.fault(tensor, made, case.expected[index], padded)

    def _block_shape(self, case: Case, index: int, tensor: Tensor) -> Shape:
        rule = self.op_at(case).rule if self.op_at and self.realigns else None
        if not rule or not rule.shifted:
            return tensor.local_shape
        # An uneven factor is padded before it is flattened, so a block holds whole rows of it.
        leading = [rule.sizes[rule.leading(dim)] for dim in rule.results[index]]
        rows = zip(tensor.shape, tensor.shards, leading)
        return tuple(math.ceil(lead / pieces) * size // lead for size, pieces, lead in rows)
