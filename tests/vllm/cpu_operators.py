"""The operators of vLLM's CPU wheel that the tests need, written in torch."""

import torch
from torch.nn import functional

_LIBRARY = torch.library.Library("_C", "FRAGMENT")


def operator(schema):
    def define(function):
        _LIBRARY.define(function.__name__ + schema)
        _LIBRARY.impl(function.__name__, function, "CompositeExplicitAutograd")

    return define


def tensors(count):
    return ", ".join(f"Tensor t{i}" for i in range(count))


def rows(slots, starts):
    """Each row's place in the batch, its slot among the requests, and the span of its tokens."""
    ends = starts.tolist()
    return [(i, slot, ends[i], ends[i + 1]) for i, slot in enumerate(slots.tolist())]


@operator("(int[] nodes) -> ()")
def init_cpu_memory_env(nodes):
    pass


@operator(f"({tensors(4)}, int padded) -> ()")
def gather_block_table_cpu(table, output, slots, counts, padded):
    for i, slot in enumerate(slots.tolist()):
        output[i, : counts[slot]] = table[slot, : counts[slot]]


@operator(f"({tensors(5)}, int size, bool enabled, int pad) -> ()")
def compute_slot_mapping_cpu(table, mapping, slots, starts, positions, size, enabled, pad):
    mapping.fill_(pad)  # kvtide uses none, and this platform has no other attention.


@operator(f"({tensors(7)}) -> ()")
def prepare_prefill_inputs_cpu(ids, following, slots, starts, tokens, prompts, computed):
    for _, slot, start, end in rows(slots, starts):
        first, prompt = int(computed[slot]), int(prompts[slot])
        if first < prompt:
            after = first + end - start
            ids[start:end] = tokens[slot, first:after]
            following[0, slot] = tokens[slot, after] if after < prompt else 0


@operator(f"({tensors(5)}) -> ()")
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for i, slot, start, end in rows(slots, starts):
        lengths[i] = computed[slot] + end - start
        positions[start:end] = computed[slot] + torch.arange(end - start)


@operator(f"({tensors(8)}, int count, int sampled) -> Tensor")
def combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, lengths, prompts, *_):
    for i, slot, _, end in rows(slots, starts):
        if lengths[i] > prompts[slot]:
            ids[end - 1] = last[slot, 0]
    return starts[1 : len(slots) + 1].long() - 1


@operator(
    f"({tensors(3)}, Tensor? a, Tensor b, Tensor c, Tensor d, Tensor? e, Tensor f, Tensor g) -> ()"
)
def post_update_cpu(slots, computed, last, bins, sampled, counts, rejected, starts, tokens, totals):
    for i, slot, start, end in rows(slots, starts):
        computed[slot] += end - start - rejected[i]
        for token in sampled[i, : counts[i]].tolist():
            last[slot] = tokens[slot, totals[slot]] = token
            totals[slot] += 1
            if bins is not None:
                bins[slot, token] += 1


@operator(f"({tensors(5)}, bool divide, bool drafting, bool wide) -> Tensor")
def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, divide, drafting, wide):
    heat = temperatures[slots.long()][:, None]
    noise = -torch.empty_like(logits).exponential_().log()
    return (logits + noise * (heat if divide else heat > 0)).argmax(1)


@operator(f"({tensors(3)}, Tensor? bias, str? act, Tensor slots, Tensor? s, int pad) -> Tensor")
def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, slots, starts, pad):
    """For one token of each request, and so with no drafts."""
    slots = slots.reshape(len(x)).long()
    window = torch.cat([states[slots], x[..., None]], -1)
    states[slots] = window[..., 1:]
    mixed = (window * weight).sum(-1) + (0 if bias is None else bias)
    return functional.silu(mixed) if activation else mixed


def recur(state, x, step, decay, into, out_of, skip):
    """Takes Mamba-2's state, [heads, channels, size], past one token, and gives its output."""
    into, out_of = (one.repeat_interleave(len(x) // len(one), 0)[:, None] for one in (into, out_of))
    state.copy_(state * (step[..., None] * decay).exp() + (step * x)[..., None] * into)
    return (state * out_of).sum(-1) + skip * x


def scan(x, steps, decay, into, out_of, chunk_size, output, **given):
    """Mamba-2's pass over prompts, which like the GPU's can give the state after each chunk."""
    steps = functional.softplus(steps + given["dt_bias"])[..., None]
    decay, skip = decay[:, None, None], given["D"][:, None]
    firsts, ends = given["cu_seqlens"].tolist(), given["cu_chunk_seqlens"].tolist()
    initial, states = given["initial_states"], []
    for t in range(len(x)):
        if t in firsts:
            empty = x.new_zeros(*x.shape[1:], into.shape[2])
            state = empty if initial is None else initial[firsts.index(t)].clone()
        output[t] = recur(state, x[t], steps[t], decay, into[t], out_of[t], skip)
        if t + 1 in ends:
            states.append(state.clone())
    wanted = slice(None) if given["return_intermediate_states"] else given["last_chunk_indices"]
    return torch.stack(states)[wanted]


@operator(
    f"({tensors(7)}, Tensor? gate, Tensor bias, bool softplus, Tensor slots, Tensor? targets, "
    "int pad, Tensor output, Tensor? accepted, Tensor? starts) -> ()"
)
def selective_state_update_cpu(states, x, steps, decay, into, out_of, skip, _, bias, *rest):
    _, slots, _, _, output, _, _ = rest
    for i, slot in enumerate(slots.reshape(len(x)).tolist()):
        step = functional.softplus(steps[i] + bias)
        output[i] = recur(states[slot], x[i], step, decay, into[i], out_of[i], skip)
