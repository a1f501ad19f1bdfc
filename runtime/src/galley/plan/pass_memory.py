"""Estimates the bytes that micro-batches add on a rank while they go through a model."""

from typing import Literal, NamedTuple

from galley.plan.dimensions import FLOAT32, Dimensions
from galley.plan.placement import is_sharded
from galley.plan.unsharded import NOTHING_WHOLE, Unsharded
from galley.plan.workload import Parts, Stage, Workload
from galley.recipe import Recipe

# Each chunk of logits adds to the whole head's gradient, so a device needs hundreds of rows in one.
HOST_LOGIT_CHUNK, DEVICE_LOGIT_CHUNK = 2**25, 2**28
# Beside a chunk, the portable head holds two float32 blocks of up to an eighth of its logits.
BLOCK_BYTES_PER_LOGIT = 1
# What a Gated DeltaNet layer keeps for each token. The rule works on chunks of tokens, in float32.
CHUNK, CHUNK_MATRICES, CHUNK_STATES, RECURRENT_VALUE_COPIES, CONVOLUTION_COPIES = 64, 8, 2, 12, 5

Gradient = Literal["all", "adapter", "none"]


class Microbatches(NamedTuple):
    """Describes one data-parallel rank's largest micro-batch, and how many a step has."""

    tokens: float
    per_step: float


def logits_per_chunk(is_host: bool, is_truncated: bool) -> int:
    """Returns how many logits the head computes at once. Truncating them takes further memory."""
    return HOST_LOGIT_CHUNK if is_host else DEVICE_LOGIT_CHUNK // (2 if is_truncated else 1)


def indivisible_tokens(recipe: Recipe) -> int:
    """Returns the most tokens that must share a micro-batch: a sample, or a preference pair."""
    responses = 2 if recipe.algorithm.needs.data == "preferences" else 1
    return recipe.data.max_prompt_tokens + responses * recipe.longest_response


def microbatches(recipe: Recipe, ranks: int) -> Microbatches:
    t, prompt, response = recipe.trainer, recipe.data.max_prompt_tokens, recipe.longest_response
    size, unit = recipe.samples_per_row, indivisible_tokens(recipe)
    group = prompt * (1 if t.packing else size) + size * response
    share = recipe.rows_per_step * group * t.replica_size / ranks
    uncounted = 0
    # A shared prefix does not count towards a budget that a sample exceeds anyway. Conversations
    # may share their first turns too.
    if t.packing and unit > t.tokens_per_microbatch:
        uncounted = prompt + response * (recipe.algorithm.needs.data == "demonstrations")
    tokens = max(min(uncounted + t.tokens_per_microbatch, share), unit)
    return Microbatches(tokens, max(share / tokens, 1))


def pass_memory(
    recipe: Recipe,
    model: Dimensions,
    workload: Workload,
    ranks: int,
    stage: Stage,
    gradient: Gradient,
    unsharded: Unsharded = NOTHING_WHOLE,
) -> Parts:
    """Returns the parts of the fullest moment: at the head, in a layer, or at the embedding."""
    t, width, batches = recipe.trainer, workload.width, microbatches(recipe, ranks)
    tokens, trains = batches.tokens / t.cp, gradient == "all"
    stream = tokens / (t.tp if t.sequence_parallel else 1)  # the tokens between two blocks
    mean, largest, norm = _layer_bytes(recipe, model, workload, tokens, stream, trains)
    layers = stage.layers * min(_in_flight(recipe, stage), batches.per_step)
    inputs = width * stream * model.hidden
    at_head, in_layer = layers * inputs, (layers - 1) * inputs + largest
    if gradient == "none":
        at_head, in_layer = inputs, largest
    elif not t.recompute:
        at_head, in_layer = layers * mean, max(layers * mean, in_layer)
    in_layer += width * stream * t.etp * model.experts_per_token * model.hidden  # a gradient

    buffers = _buffers(recipe, model, workload, ranks, stage, trains, unsharded)
    moments = [(in_layer, 0.0, buffers.in_layer), (0.0, 0.0, buffers.at_embedding)]
    if buffers.reducing:
        moments.append((at_head - (inputs if t.recompute else mean), 0.0, buffers.reducing))
    if stage.number == t.pp - 1:
        makes_gradient = trains and _makes_vocabulary_gradients(recipe, ranks)
        logits = _logit_bytes(recipe, model, workload, tokens, makes_gradient)
        moments.append((at_head + norm, logits, buffers.at_head))
    return dict(zip(("activations", "logits", "buffers"), max(moments, key=sum), strict=True))


def _in_flight(recipe: Recipe, stage: Stage) -> float:
    """Returns how many micro-batches go forward through a stage before the first comes back."""
    pp, vpp, later = recipe.trainer.pp, recipe.trainer.vpp, recipe.trainer.pp - 1 - stage.number
    return later + 1 if vpp == 1 else (2 * later + (vpp - 1) * pp + 1) / vpp


def _layer_bytes(
    recipe: Recipe,
    model: Dimensions,
    workload: Workload,
    tokens: float,
    stream: float,
    trains: bool,
) -> tuple[float, float, float]:
    """Returns what the mean layer, the largest layer and the last norm keep for the backward pass.

    Only a CPU in float32 is known to have fused kernels. The portable ones keep more.
    """
    t, width = recipe.trainer, workload.width
    is_portable = not (workload.is_host and width == FLOAT32)
    normed = FLOAT32 * (2 if is_portable and trains else 1)
    swiglu = width * (4 if is_portable else 3)
    norm = stream * model.hidden * (normed + width)
    # The backward pass computes a projection's input again, if it comes from a norm or SwiGLU.
    recomputed = width * (trains and not is_portable and t.backend == "fsdp")
    shared = 2 * norm + tokens * (swiglu - recomputed) * model.ffn_width / t.tp
    if model.experts:  # the tokens are taken to be routed evenly
        row = 2 * width * model.hidden * t.etp + swiglu * model.expert_width
        shared += stream * (model.experts_per_token * row + FLOAT32 * model.hidden)
    else:  # only a dense layer computes the norm before its MLP again
        shared -= stream * recomputed * model.hidden

    queries = model.query_heads * model.head_width / t.tp
    keys = max(model.key_heads / t.tp, 1) * model.head_width
    attention = (queries + keys) * (2 * width + normed * model.has_query_norm)
    attention += 2 * width * queries * model.has_attention_gate
    attention -= recomputed * model.hidden  # the output of the norm before attention

    key, value = model.recurrent_key_width, model.recurrent_value_width
    head = CHUNK_MATRICES * CHUNK + RECURRENT_VALUE_COPIES * value
    head += CHUNK_STATES * key * value // CHUNK
    convolution = CONVOLUTION_COPIES * width * model.convolution_channels
    recurrence = (FLOAT32 * model.recurrent_heads * head + convolution) / t.tp

    mean = (model.attention_layers * attention + model.recurrent_layers * recurrence) / model.layers
    return shared + tokens * mean, shared + tokens * max(attention, recurrence), norm


def _makes_vocabulary_gradients(recipe: Recipe, ranks: int) -> bool:
    """False if the embedding's and the head's gradients go straight into their float32 sums."""
    return recipe.trainer.backend == "megatron" or is_sharded(recipe.trainer, ranks)


def _logit_bytes(
    recipe: Recipe, model: Dimensions, workload: Workload, tokens: float, makes_gradient: bool
) -> float:
    """Returns the bytes of a chunk of logits, which becomes its gradient, and of the head's."""
    tp, width = recipe.trainer.tp, workload.width
    responses = recipe.samples_per_row * recipe.longest_response
    scored = tokens * responses / (recipe.data.max_prompt_tokens + responses)
    limit = logits_per_chunk(workload.is_host, is_truncated=False)
    chunk = min(limit, scored * model.vocabulary / tp)
    head_gradient = (FLOAT32 + width * (width != FLOAT32)) * model.embedding / tp
    return chunk * (width + BLOCK_BYTES_PER_LOGIT) + makes_gradient * head_gradient


class _Buffers(NamedTuple):
    """Gives the bytes of gathered weights and of gradients on their way, at each moment."""

    at_head: float
    in_layer: float
    reducing: float
    """After a layer's backward pass, while FSDP2 reduces its gradients."""
    at_embedding: float


def _buffers(
    recipe: Recipe,
    model: Dimensions,
    workload: Workload,
    ranks: int,
    stage: Stage,
    trains: bool,
    unsharded: Unsharded,
) -> _Buffers:
    t, width = recipe.trainer, workload.width
    if not is_sharded(t, ranks):
        # A weight's gradient exists on its own before it is added to the float32 sum. On Megatron
        # so does the embedding's, and a tied head's waits for it.
        makes_gradient = trains and _makes_vocabulary_gradients(recipe, ranks)
        embedding = makes_gradient * width * model.embedding / t.tp
        waiting = embedding if model.tied and t.pp == 1 else 0
        weight = model.largest_in_layer / (t.ep * t.etp if model.experts else t.tp)
        at_embedding = waiting + embedding * (stage.number == 0)
        return _Buffers(0, waiting + trains * width * weight, 0, at_embedding)
    layer, ends = model.layer_dense + model.layer_experts, (2 - model.tied) * model.embedding
    # The embedding and the head stay gathered, and one layer computes while the next one arrives.
    arriving = 0 if unsharded.parameters else width * layer  # else it is counted with those kept
    if not trains:  # the forward pass keeps the buffer in which a layer, or those two, arrived
        gathered = width * (ends + layer) + arriving
        return _Buffers(gathered, gathered + width * layer, 0, 2 * width * ends)
    # Gradients are reduced in a float32 buffer, which lives until the next is made. gloo copies it.
    reduced = FLOAT32 * (1 + 1 / ranks + workload.is_host)
    root = width * (ends + model.embedding)
    freed = FLOAT32 * layer * unsharded.gradients  # a kept gradient goes once it is in the buffer
    return _Buffers(
        at_head=width * (ends + layer),
        in_layer=root + arriving + (2 * width + FLOAT32) * layer - freed,
        reducing=root + arriving + max(reduced * layer - freed, FLOAT32 * layer),
        at_embedding=max(
            root + width * model.embedding + FLOAT32 * layer - freed,
            max(reduced, width + FLOAT32) * ends,
        ),
    )
