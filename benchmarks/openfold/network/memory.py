"""How many blocks the backward pass must compute anew, so that the activations fit into memory."""

from typing import NamedTuple

from mlhpc.benchmarks.openfold.settings import OpenFoldHparams


class BatchShape(NamedTuple):
    samples: int
    residues: int
    centres: int
    extra_rows: int
    templates: int


class _StackCost(NamedTuple):
    blocks: int
    inputs: int  # values that a block keeps even if it is computed anew
    stored: int  # values that it keeps otherwise


def _attention(width: int, inner_width: int, samples: int) -> int:
    """Count the values per cell. To put several samples among the heads takes a copy of queries, keys and values."""
    return width + (5 if samples == 1 else 8) * inner_width


def _triangles(width: int, inner_width: int, samples: int) -> int:
    return 2 * _attention(width, inner_width, samples) + 2 * 8 * width


def stack_costs(sizes: OpenFoldHparams, shape: BatchShape) -> list[_StackCost]:
    """Count the values that a block of the template stack, the extra stack and the Evoformer keeps."""
    pairs = shape.samples * shape.residues**2
    per_pair = _triangles(sizes.c_z, sizes.pair_heads * sizes.pair_head_dim, shape.samples) + 5 * sizes.c_z
    per_pair += 2 * sizes.pair_heads + (1 + shape.templates) * sizes.msa_heads  # the biases

    def alignment_stack(blocks: int, rows: int, width: int, head_width: int) -> _StackCost:
        cells = shape.samples * rows * shape.residues
        per_cell = 2 * _attention(width, sizes.msa_heads * head_width, shape.samples) + 6 * width + 2 * sizes.outer_dim
        return _StackCost(blocks, cells * width + pairs * sizes.c_z, cells * per_cell + pairs * per_pair)

    template_heads = sizes.pair_heads * sizes.template_head_dim
    per_template_pair = _triangles(sizes.c_t, template_heads, shape.samples * shape.templates) + 3 * sizes.c_t
    template_pairs = shape.templates * pairs
    return [
        _StackCost(sizes.template_blocks, template_pairs * sizes.c_t, template_pairs * per_template_pair),
        alignment_stack(sizes.extra_msa_blocks, shape.extra_rows, sizes.c_e, sizes.extra_msa_head_dim),
        alignment_stack(sizes.evoformer_blocks, shape.centres + shape.templates, sizes.c_m, sizes.msa_head_dim),
    ]


def share_to_recompute(sizes: OpenFoldHparams, shape: BatchShape, room: float) -> float:
    """Return the least share of each stack's blocks, given room for this many values."""
    costs = stack_costs(sizes, shape)
    room -= 2 * max(cost.stored for cost in costs)  # for the block at work, the embedders and the losses
    room -= sum(cost.blocks * cost.inputs for cost in costs)
    wanted = sum(cost.blocks * (cost.stored - cost.inputs) for cost in costs)
    return 0.0 if wanted <= max(room, 0) else min(1.0, 1 - room / wanted)
