/* delta_net.c: the gated delta net and the attention output gate. kernels/delta_net.h defines the
 * state layout and the timestep order. */
#include "kernels/delta_net.h"

#include "kernels/cpu/matmul.h"

constexpr int DIM = DELTA_HEAD_DIM;
constexpr int STATE_TILE_FLOATS = DIM * DELTA_TILE_COLS;

typedef struct {
    const cpu_backend *cpu;
    const delta_net_op *op;
    delta_net_memory memory;
    const batch_sequence *seqs;
    int32_t row_count;
    cpu_rows output;
} delta_job;

static void activate_timestep(const delta_job *job, const batch_sequence *seq, int32_t timestep) {
    const delta_net_memory *m = &job->memory;
    const float *inputs[DELTA_CONV_WIDTH];
    for (int32_t t = DELTA_CONV_HISTORY, input_timestep = timestep; t >= 0;
         t--, input_timestep = delta_get_previous_timestep(m, seq, input_timestep)) {
        inputs[t] = delta_get_input(m, seq, input_timestep);
    }
    float *activated = delta_get_activated(m, seq, timestep);
    int32_t gates_offset = delta_get_gates_offset(m);
    for (int32_t head = 0; head * DIM < gates_offset; head++) {
        float target_norm =
            head < m->key_head_count ? 1 / sqrtf(DIM) : (float)(head < 2 * m->key_head_count);
        job->cpu->kernels->convolve_delta_head(inputs, head * DIM, cpu_cast_vector(job->op->conv),
                                               gates_offset, target_norm, activated);
    }
    for (int32_t head = 0; head < m->value_head_count; head++) {
        delta_activate_gates(
            inputs[DELTA_CONV_HISTORY] + gates_offset + head, cpu_cast_vector(job->op->rates)[head],
            cpu_cast_vector(job->op->a_bias)[head], activated + gates_offset + head);
    }
}

/* One task per row, followed by one task per sequence for its replayed rows. */
static void run_activation_task(void *context, int32_t index) {
    const delta_job *job = context;
    if (index < job->row_count) {
        const batch_sequence *seq =
            &job->seqs[batch_get_rows(job->memory.p, PASS_TARGET)[index].seq];
        activate_timestep(job, seq, delta_get_replayed_count(seq) + index - seq->first_row);
        return;
    }
    const batch_sequence *seq = &job->seqs[index - job->row_count];
    for (int32_t timestep = 0; timestep < delta_get_replayed_count(seq); timestep++)
        activate_timestep(job, seq, timestep);
}

/* A tile of DELTA_TILE_COLS columns of the state S, for one value head of one sequence. It is small
 * enough to stay in L1 across all timesteps. */
typedef struct {
    const delta_job *job;
    const batch_sequence *seq;
    int32_t head, column;
} state_tile;

static void apply_timestep(const state_tile *w, int32_t timestep, const float *from, float *to) {
    const delta_net_memory *m = &w->job->memory;
    const cpu_backend *cpu = w->job->cpu;
    const float *activated = delta_get_activated(m, w->seq, timestep),
                *gates = activated + delta_get_gates_offset(m) + w->head;
    const float *q = activated + delta_get_query_offset(m, w->head, w->job->op->tiles_key_heads);
    const float *v = activated + (2 * m->key_head_count + w->head) * DIM + w->column;
    cpu_delta_timestep values = {q, q + m->key_head_count * DIM, v, gates[0], gates[DIM]};
    /* The row stride is too large for the hardware prefetcher. */
    for (int32_t i = 0; i < DIM; i += 16) {
        __builtin_prefetch(values.q + m->stride + i);
        __builtin_prefetch(values.k + m->stride + i);
    }
    const float *const other_operands[] = {v, v + 16, gates, gates + DIM};
    for (size_t i = 0; i < COUNT_OF(other_operands); i++)
        __builtin_prefetch(other_operands[i] + m->stride);
    int32_t row = timestep - delta_get_replayed_count(w->seq);
    float unused[DELTA_TILE_COLS], *out = unused;
    if (row >= 0) {
        out = cpu_get_row(w->job->output, w->seq->first_row + row) + w->head * DIM + w->column;
    }
    cpu->kernels->update_delta_state(&values, from, to, out);
}

static float *get_state_tile(const state_tile *w, int32_t slot) {
    return delta_get_state(&w->job->memory, slot, w->head) + w->column * DIM;
}

static void scan_tile(const state_tile *w) {
    const batch_state *state = &w->seq->state;
    float *slot_state = get_state_tile(w, state->slot);
    const float *from = state->source_slot < 0
                            ? memset(slot_state, 0, STATE_TILE_FLOATS * sizeof *slot_state)
                            : get_state_tile(w, state->source_slot);
    for (int32_t timestep = 0;; timestep++, from = slot_state) {
        if (state->save_slot >= 0 && timestep == state->save_after_count) {
            memcpy(get_state_tile(w, state->save_slot), from, STATE_TILE_FLOATS * sizeof *from);
        }
        if (timestep == delta_get_committed_count(w->seq)) break;
        apply_timestep(w, timestep, from, slot_state);
    }
    alignas(64) float branch[STATE_TILE_FLOATS];
    for (uint64_t done = 0, path;
         (path = delta_find_next_branch(w->job->memory.p, w->seq, &done));) {
        for (from = slot_state; path; path &= path - 1, from = branch) {
            apply_timestep(w, delta_get_replayed_count(w->seq) + delta_find_lowest_bit(path), from,
                           branch);
        }
    }
}

static void scan_head(const delta_job *job, const batch_sequence *seq, int32_t head) {
    const cpu_backend *cpu = job->cpu;
    for (int32_t column = 0; column < DIM; column += DELTA_TILE_COLS) {
        scan_tile(&(state_tile){job, seq, head, column});
    }
    for (int32_t row = seq->first_row; row < seq->first_row + seq->row_count; row++) {
        float *out = cpu_get_row(job->output, row) + head * DIM;
        alignas(64) float normed[DIM];
        rms_norm norm = job->op->head_norm;
        cpu->kernels->apply_rmsnorm(out, DIM, cpu_cast_vector(norm.weight), norm.epsilon, normed);
        memcpy(out, cpu_get_row(cpu->delta_z, row) + head * DIM, sizeof normed);
        cpu->kernels->apply_swiglu(out, normed, DIM);
    }
}

/* Copies the oldest row first, because the source and destination may be in the same slot. */
static void save_conv_history(const delta_net_memory *m, const batch_sequence *seq, int32_t slot,
                              int32_t timestep_count) {
    size_t byte_count = (size_t)delta_get_gates_offset(m) * sizeof(float);
    for (int32_t i = -DELTA_CONV_HISTORY; i < 0; i++) {
        const float *input = delta_get_input(m, seq, timestep_count + i);
        if (input) {
            memcpy(delta_get_saved_input(m, slot, i), input, byte_count);
        } else {
            memset(delta_get_saved_input(m, slot, i), 0, byte_count);
        }
    }
}

static void save_inputs(const delta_net_memory *m, const batch_sequence *seq) {
    const batch_state *state = &seq->state;
    if (state->save_slot >= 0) save_conv_history(m, seq, state->save_slot, state->save_after_count);
    save_conv_history(m, seq, state->slot, delta_get_committed_count(seq));
    for (int32_t row = 1; seq->kind == SEQ_DECODE && row < seq->row_count; row++) {
        memcpy(delta_get_saved_input(m, state->slot, row - 1),
               delta_get_input(m, seq, delta_get_replayed_count(seq) + row),
               (size_t)delta_get_row_floats(m->key_head_count, m->value_head_count) *
                   sizeof(float));
    }
}

static void run_scan_task(void *context, int32_t index) {
    const delta_job *job = context;
    int32_t head_count = job->memory.value_head_count, head = index % (head_count + 1);
    const batch_sequence *seq = &job->seqs[index / (head_count + 1)];
    if (head < head_count) {
        scan_head(job, seq, head);
    } else {
        save_inputs(&job->memory, seq);
    }
}

void cpu_gated_delta_net(compute_backend *backend, backend_input input, const delta_net_op *op,
                         backend_buffer output) {
    cpu_backend *cpu = (cpu_backend *)backend;
    const backend_limits *l = &cpu->limits;
    const batch_pass_layout *pass = &cpu->batch->passes[PASS_TARGET];
    cpu_rows inputs = cpu->delta_inputs;
    delta_job job = {
        cpu,
        op,
        delta_make_memory(l, cpu->batch, op, inputs.data, cpu->delta_mixed.data, inputs.stride),
        batch_get_sequences(cpu->batch, PASS_TARGET),
        pass->row_count,
        cpu->buffers[output]};
    for (int32_t i = 0; i < cpu->batch->tree_sequence_count; i++)
        assert(job.seqs[i].row_count <= l->state_tree_rows);

    const cpu_matrix *matrices[] = {cpu_cast_matrix(op->qkv), cpu_cast_matrix(op->z),
                                    cpu_cast_matrix(op->a), cpu_cast_matrix(op->b)};
    float *gates = inputs.data + delta_get_gates_offset(&job.memory);
    const cpu_rows to[] = {
        inputs, cpu->delta_z, {gates, inputs.stride}, {gates + DIM, inputs.stride}};
    cpu_source source = cpu_get_source(cpu, PASS_TARGET, input);
    cpu_input x = cpu_input_load(cpu, source, matrices, COUNT_OF(matrices));
    for (size_t i = 0; i < COUNT_OF(matrices); i++) cpu_multiply(cpu, &x, matrices[i], to[i], true);

    thread_pool_run(cpu->thread_pool, pass->row_count + pass->sequence_count,
                    (int64_t)pass->row_count * matrices[0]->row_count, run_activation_task, &job);
    thread_pool_run(cpu->thread_pool, pass->sequence_count * (l->delta_value_heads + 1),
                    (int64_t)(pass->row_count + 4 * pass->sequence_count) * l->delta_value_heads *
                        DELTA_HEAD_FLOATS / 8,
                    run_scan_task, &job);
}

typedef struct {
    const cpu_backend *cpu;
    const cpu_matrix *gate;
    cpu_input x;
    cpu_rows heads;
} output_gate_job;

static void run_output_gate_task(void *context, int32_t index) {
    const output_gate_job *job = context;
    int32_t chunk = index / job->gate->panel_count, panel = index % job->gate->panel_count;
    cpu_panel_output gate;
    cpu_multiply_panel(&job->x, chunk, job->gate, panel, &gate);
    for (int32_t i = 0; i < cpu_get_chunk_rows(&job->x, chunk); i++) {
        float *row = cpu_get_row(job->heads, chunk * job->x.chunk_rows + i);
        job->cpu->kernels->apply_sigmoid_gate(row + panel * PANEL_ROWS, gate.rows[i], PANEL_ROWS);
    }
}

void cpu_output_gate(compute_backend *backend, batch_pass pass, backend_input input,
                     const backend_matrix *gate, backend_buffer heads) {
    cpu_backend *cpu = (cpu_backend *)backend;
    const cpu_matrix *weight = cpu_cast_matrix(gate);
    output_gate_job job = {cpu, weight,
                           cpu_input_load(cpu, cpu_get_source(cpu, pass, input), &weight, 1),
                           cpu->buffers[heads]};
    thread_pool_run(cpu->thread_pool, job.x.chunk_count * weight->panel_count,
                    cpu_estimate_multiply_cycles(&job.x, weight->row_count), run_output_gate_task,
                    &job);
}
