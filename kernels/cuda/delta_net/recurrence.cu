/* recurrence.cu: the gated delta net between its input and output projections. kernels/delta_net.h
 * defines the memory layout and the timestep order.
 *
 * The causal convolution runs on all rows in parallel. The recurrence is sequential over timesteps
 * but independent across the columns of the state S, so each warp keeps 8 columns in registers and
 * needs no barrier. */
#include "kernels/cuda/delta_net/recurrence.h"
#include "kernels/cuda/elementwise/rows.cuh"

static_assert(DELTA_HEAD_DIM == BLOCK_N, "a warp must hold one head, 4 values per lane");

constexpr int HEAD_DIM = DELTA_HEAD_DIM;
constexpr int RECURRENCE_THREADS = 128, BLOCK_V = 32, V_TILE_COUNT = HEAD_DIM / BLOCK_V;
constexpr int COLUMN_LANES = 8; /* lanes per pair of S columns; each holds 4 vec4 of both */

DEVICE vec4 silu(vec4 x) {
    UNROLL_4(c) x.at[c] *= sigmoid(x.at[c]);
    return x;
}

DEVICE const batch_sequence *get_sequence(const cuda_delta_net_args &d, int index) {
    return batch_get_sequences(d.memory.p, PASS_TARGET) + index;
}

/* Convolution, SiLU, L2 normalization of q and k, and gate activation. One warp per (timestep,
 * head); the pass's rows come first, then each sequence's replayed timesteps. */
KERNEL __launch_bounds__(32 * ROW_WARPS) delta_conv_kernel(ARGS(cuda_delta_net_args) d) {
    pdl_launch_dependents_and_wait();
    const delta_net_memory *m = &d.memory;
    int index = (int)blockIdx.x * ROW_WARPS + warp_index(), head = (int)blockIdx.y, timestep;
    const batch_sequence *seq;
    if (index < d.rows.count) {
        if (index >= load_range_end(d.rows)) return;
        seq = get_sequence(d, batch_get_rows(m->p, PASS_TARGET)[index].seq);
        timestep = delta_get_replayed_count(seq) + index - seq->first_row;
    } else {
        if ((index - d.rows.count) / BATCH_MAX_TREE_DEPTH >= load_range_end(d.sequences)) return;
        seq = get_sequence(d, (index - d.rows.count) / BATCH_MAX_TREE_DEPTH);
        timestep = (index - d.rows.count) % BATCH_MAX_TREE_DEPTH;
        if (timestep >= delta_get_replayed_count(seq)) return;
    }
    float *activated = delta_get_activated(m, seq, timestep);
    int gates_offset = delta_get_gates_offset(m), column = head * HEAD_DIM + lane_index() * 4;
    if (head * HEAD_DIM == gates_offset) {
        for (int h = lane_index(); h < m->value_head_count; h += 32) {
            delta_activate_gates(delta_get_input(m, seq, timestep) + gates_offset + h, d.rates[h],
                                 d.a_bias[h], activated + gates_offset + h);
        }
        return;
    }
    vec4 sum = vec4_splat(0);
#pragma unroll
    for (int t = DELTA_CONV_HISTORY; t >= 0;
         t--, timestep = delta_get_previous_timestep(m, seq, timestep)) {
        const float *input = delta_get_input(m, seq, timestep);
        sum = sum + (input ? vec4_load(input + column) : vec4_splat(0)) *
                        vec4_load(d.conv + t * gates_offset + column);
    }
    sum = silu(sum);
    if (head < 2 * m->key_head_count) {
        float squares = warp_reduce_sum(vec4_sum(sum * sum)) + 1e-6f;
        sum = sum * rsqrtf(head < m->key_head_count ? squares * HEAD_DIM : squares);
    }
    vec4_store(activated + column, sum);
}

/* One thread's elements of S, and of a timestep's inputs. */
struct state_fragment {
    vec4 columns[2][4];
};

struct timestep_fragment {
    vec4 q[4], k[4];
    float2 v;
    float decay, beta;
};

/* One thread's addresses and offsets for loading timesteps and storing outputs. */
struct timestep_iterator {
    const float *replayed_rows, *rows; /* convolution outputs */
    float *out;
    int replayed_count, stride, out_stride;
    int q_offset, k_offset, v_offset, gates_offset;
};

DEVICE timestep_fragment load_timestep(const timestep_iterator &iterator, int timestep) {
    int row = timestep - iterator.replayed_count;
    const float *activated = row < 0 ? iterator.replayed_rows + timestep * iterator.stride
                                     : iterator.rows + (size_t)row * iterator.stride;
    timestep_fragment s;
    UNROLL_4(i) {
        s.q[i] = vec4_load(activated + iterator.q_offset + i * 4 * COLUMN_LANES);
        s.k[i] = vec4_load(activated + iterator.k_offset + i * 4 * COLUMN_LANES);
    }
    s.v = *(const float2 *)(activated + iterator.v_offset);
    s.decay = activated[iterator.gates_offset];
    s.beta = activated[iterator.gates_offset + HEAD_DIM];
    return s;
}

DEVICE float compute_column_dot(const vec4 (&column)[4], const vec4 (&x)[4]) {
    vec4 sum = column[0] * x[0];
#pragma unroll
    for (int i = 1; i < 4; i++)
        UNROLL_4(c) sum.at[c] = fmaf(column[i].at[c], x[i].at[c], sum.at[c]);
    return warp_reduce_sum(vec4_sum(sum), COLUMN_LANES);
}

DEVICE float update_column(vec4 (&column)[4], const timestep_fragment &s, float v) {
    float delta = (v - s.decay * compute_column_dot(column, s.k)) * s.beta;
    UNROLL_4(i)
    UNROLL_4(c) column[i].at[c] = fmaf(s.k[i].at[c], delta, column[i].at[c] * s.decay);
    return compute_column_dot(column, s.q);
}

DEVICE void apply_timestep(const timestep_iterator &iterator, int timestep,
                           const timestep_fragment &s, state_fragment &state) {
    float2 output = {update_column(state.columns[0], s, s.v.x),
                     update_column(state.columns[1], s, s.v.y)};
    if (timestep < iterator.replayed_count || lane_index() % COLUMN_LANES) return;
    *(float2 *)(iterator.out + (size_t)(timestep - iterator.replayed_count) * iterator.out_stride) =
        output;
}

/* A tile of BLOCK_V state columns is stored in thread order, for coalesced access. */
DEVICE float *get_state_address(const cuda_delta_net_args &d, int slot) {
    float *matrix = delta_get_state(&d.memory, slot, (int)blockIdx.y / V_TILE_COUNT);
    return matrix + blockIdx.y % V_TILE_COUNT * HEAD_DIM * BLOCK_V + thread_index() * 4;
}

DEVICE state_fragment load_state(const cuda_delta_net_args &d, int slot) {
    state_fragment state = {};
    if (slot < 0) return state;
    const float *from = get_state_address(d, slot);
#pragma unroll
    for (int i = 0; i < 8; i++)
        state.columns[i / 4][i % 4] = vec4_load(from + i * 4 * RECURRENCE_THREADS);
    return state;
}

DEVICE void store_state(const cuda_delta_net_args &d, int slot, const state_fragment &state) {
    float *to = get_state_address(d, slot);
#pragma unroll
    for (int i = 0; i < 8; i++)
        vec4_store(to + i * 4 * RECURRENCE_THREADS, state.columns[i / 4][i % 4]);
}

DEVICE timestep_iterator make_timestep_iterator(const cuda_delta_net_args &d,
                                                const batch_sequence *seq) {
    const delta_net_memory *m = &d.memory;
    int head = (int)blockIdx.y / V_TILE_COUNT;
    int column = head * HEAD_DIM + (int)blockIdx.y % V_TILE_COUNT * BLOCK_V +
                 thread_index() / COLUMN_LANES * 2;
    timestep_iterator iterator;
    iterator.replayed_count = delta_get_replayed_count(seq);
    iterator.replayed_rows = delta_get_activated(m, seq, 0);
    iterator.rows = delta_get_activated(m, seq, iterator.replayed_count);
    iterator.stride = (int)m->stride;
    iterator.out = d.state_outputs + (size_t)seq->first_row * d.z_stride + column;
    iterator.out_stride = d.z_stride;
    iterator.q_offset =
        delta_get_query_offset(m, head, d.tiles_key_heads) + lane_index() % COLUMN_LANES * 4;
    iterator.k_offset = iterator.q_offset + m->key_head_count * HEAD_DIM;
    iterator.v_offset = 2 * m->key_head_count * HEAD_DIM + column;
    iterator.gates_offset = delta_get_gates_offset(m) + head;
    return iterator;
}

DEVICE void run_recurrence(const cuda_delta_net_args &d, const batch_sequence *seq) {
    batch_state slots = seq->state;
    timestep_iterator iterator = make_timestep_iterator(d, seq);
    state_fragment state = load_state(d, slots.source_slot);
    timestep_fragment next = load_timestep(iterator, 0);
    for (int timestep = 0, n = delta_get_committed_count(seq);; timestep++) {
        if (slots.save_slot >= 0 && timestep == slots.save_after_count)
            store_state(d, slots.save_slot, state);
        if (timestep == n) break;
        timestep_fragment current = next; /* Prefetches the next timestep during this one. */
        next = load_timestep(iterator, min(timestep + 1, n - 1));
        apply_timestep(iterator, timestep, current, state);
    }
    store_state(d, slots.slot, state);
    for (uint64_t done = 0, path; (path = delta_find_next_branch(d.memory.p, seq, &done));) {
        for (state = load_state(d, slots.slot); path; path &= path - 1) {
            int timestep = iterator.replayed_count + delta_find_lowest_bit(path);
            apply_timestep(iterator, timestep, load_timestep(iterator, timestep), state);
        }
    }
}

/* Saves 4 columns of the convolution state, which no other thread accesses. Copies the oldest row
 * first, because source and destination may overlap within one slot. */
DEVICE void save_conv_state(const delta_net_memory *m, const batch_sequence *seq, int slot,
                            int timestep_count, int column) {
    for (int i = -DELTA_CONV_HISTORY; i < 0; i++) {
        const float *input = delta_get_input(m, seq, timestep_count + i);
        vec4_store(delta_get_saved_input(m, slot, i) + column,
                   input ? vec4_load(input + column) : vec4_splat(0));
    }
}

DEVICE void save_inputs(const delta_net_memory *m, const batch_sequence *seq, int column) {
    batch_state slots = seq->state;
    if (slots.save_slot >= 0)
        save_conv_state(m, seq, slots.save_slot, slots.save_after_count, column);
    save_conv_state(m, seq, slots.slot, delta_get_committed_count(seq), column);
    for (int row = 1; seq->kind == SEQ_DECODE && row < seq->row_count; row++) {
        vec4_store(
            delta_get_saved_input(m, slots.slot, row - 1) + column,
            vec4_load(delta_get_input(m, seq, delta_get_replayed_count(seq) + row) + column));
    }
}

/* The grid is (sequence, y), where y covers each head's V tiles and then the blocks that run
 * save_inputs. */
KERNEL __launch_bounds__(RECURRENCE_THREADS) delta_recurrence_kernel(ARGS(cuda_delta_net_args) d) {
    pdl_launch_dependents_and_wait();
    if ((int)blockIdx.x >= load_range_end(d.sequences)) return;
    const batch_sequence *seq = get_sequence(d, (int)blockIdx.x);
    int save_block = (int)blockIdx.y - d.memory.value_head_count * V_TILE_COUNT;
    if (save_block < 0) return run_recurrence(d, seq);
    int column = (save_block * RECURRENCE_THREADS + thread_index()) * 4;
    if (column < (int)d.memory.stride) save_inputs(&d.memory, seq, column);
}

KERNEL __launch_bounds__(32 * ROW_WARPS) delta_gated_rmsnorm_kernel(ARGS(cuda_delta_net_args) d) {
    pdl_launch_dependents_and_wait();
    int row = (int)blockIdx.x * ROW_WARPS + warp_index(), dim = lane_index() * 4;
    if (row >= load_range_end(d.rows)) return;
    size_t offset = (size_t)row * d.z_stride + blockIdx.y * HEAD_DIM + dim;
    vec4 x = vec4_load(d.state_outputs + offset);
    x = x * rsqrtf(warp_reduce_sum(vec4_sum(x * x)) / HEAD_DIM + d.epsilon) *
        vec4_load(d.norm + dim);
    vec4_store(d.attention_output + (size_t)row * d.attention_output_stride +
                   blockIdx.y * HEAD_DIM + dim,
               x * silu(vec4_load(d.z + offset)));
}

void cuda_launch_delta_net(cuda_stream *stream, const cuda_delta_net_args *delta) {
    const delta_net_memory &m = delta->memory;
    int timestep_count = delta->rows.count + delta->sequences.count * BATCH_MAX_TREE_DEPTH;
    dim3 conv_grid(ceil_div(timestep_count, ROW_WARPS),
                   delta_get_conv_head_count(m.key_head_count, m.value_head_count) + 1);
    launch(stream, "delta_conv", delta_conv_kernel, {conv_grid, 32 * ROW_WARPS, 0}, *delta);
    dim3 recurrence_grid(delta->sequences.count,
                         m.value_head_count * V_TILE_COUNT +
                             ceil_div((int)m.stride, 4 * RECURRENCE_THREADS));
    launch(stream, "delta_recurrence", delta_recurrence_kernel,
           {recurrence_grid, RECURRENCE_THREADS, 0}, *delta);
    dim3 norm_grid(ceil_div(delta->rows.count, ROW_WARPS), m.value_head_count);
    launch(stream, "delta_gated_rmsnorm", delta_gated_rmsnorm_kernel,
           {norm_grid, 32 * ROW_WARPS, 0}, *delta);
}

struct gate_args {
    cuda_rows gates;
    uint16_t *attention_output;
    int attention_output_stride;
};

KERNEL __launch_bounds__(32 * ROW_WARPS) output_gate_kernel(ARGS(gate_args) args) {
    pdl_launch_dependents_and_wait();
    int row = (int)blockIdx.x * ROW_WARPS + warp_index();
    int column = (int)blockIdx.y * BLOCK_N + lane_index() * 4;
    if (row >= load_range_end(args.gates.rows) || column >= args.gates.width) return;
    uint16_t *output = args.attention_output + (size_t)row * args.attention_output_stride + column;
    vec4 x = vec4_load(output),
         gate = vec4_load(args.gates.values + (size_t)row * args.gates.stride + column);
    UNROLL_4(c) x.at[c] *= sigmoid(gate.at[c]);
    vec4_store(output, x);
}

void cuda_launch_output_gate(cuda_stream *stream, const cuda_rows *gates,
                             uint16_t *attention_output, int32_t attention_output_stride) {
    launch(stream, "output_gate", output_gate_kernel, get_row_launch_config(*gates),
           gate_args{*gates, attention_output, attention_output_stride});
}
