/* moe.c: mixture of experts as a grouped GEMM. Rows are grouped by expert, so each expert's weights
 * are read once per step. For batch invariance, a row accumulates its experts' outputs in order of
 * expert id. */
#include <math.h>

#include "kernels/cpu/matmul.h"

/* An expert and up to MAX_CHUNK_ROWS of the rows routed to it. */
struct cpu_expert_group {
    const mlp_weights *weights;
    const cpu_expert_assignment *assignments;
    cpu_input x, intermediate;
};

size_t cpu_get_max_expert_assignments(const backend_limits *limits) {
    return limits->expert_count
               ? (size_t)limits->max_rows * (size_t)(limits->active_expert_count + 1)
               : 0;
}

size_t cpu_get_expert_groups_bytes(const backend_limits *limits) {
    size_t n =
        cpu_get_max_expert_assignments(limits) / MAX_CHUNK_ROWS + (size_t)limits->expert_count + 1;
    return n * sizeof(cpu_expert_group);
}

typedef struct {
    cpu_backend *cpu;
    const moe_op *op;
    cpu_source source;
    backend_output output;
    int32_t row_count, width, expert_count;
    int32_t assignments_per_row; /* includes the shared expert, whose id is expert_count */
    int32_t group_count, gate_panel_count, down_task_count;
} moe_job;

/* Fills assignments[0..n) with the top n experts in descending order of score. routing_weight holds
 * the raw score. */
static void select_top_experts(const float *scores, int32_t expert_count, int32_t n,
                               cpu_expert_assignment *assignments) {
    for (int32_t e = 0; e < expert_count; e++) {
        int32_t index = MIN(e, n);
        for (; index > 0 && scores[e] > assignments[index - 1].routing_weight; index--) {
            if (index < n) assignments[index] = assignments[index - 1];
        }
        if (index < n)
            assignments[index] = (cpu_expert_assignment){.expert = e, .routing_weight = scores[e]};
    }
}

static void run_routing_task(void *context, int32_t row) {
    const moe_job *m = context;
    const cpu_moe_workspace *workspace = &m->cpu->experts;
    const float *scores = cpu_get_row(workspace->scores, row);
    cpu_expert_assignment *assignments = workspace->by_row + row * m->assignments_per_row;
    int32_t n = m->op->active_expert_count;
    select_top_experts(scores, m->expert_count, n, assignments);
    float max_score = assignments[0].routing_weight, total = 0;
    for (int32_t i = 0; i < n; i++)
        assignments[i].routing_weight = expf(assignments[i].routing_weight - max_score);
    for (int32_t i = 0; m->op->renormalizes && i < n; i++) total += assignments[i].routing_weight;
    for (int32_t e = 0; !m->op->renormalizes && e < m->expert_count; e++)
        total += expf(scores[e] - max_score);
    for (int32_t i = 0; i < n; i++) assignments[i].routing_weight /= total;
    if (m->op->shared) {
        float gate = cpu_get_row(workspace->shared_scores, row)[0];
        assignments[n] = (cpu_expert_assignment){.expert = m->expert_count,
                                                 .routing_weight = 1 / (1 + expf(-gate))};
    }
    for (int32_t i = 0; i < m->assignments_per_row; i++) assignments[i].row = row;
}

static void route_rows(moe_job *m) {
    cpu_backend *cpu = m->cpu;
    const cpu_matrix *routers[] = {cpu_cast_matrix(m->op->router),
                                   cpu_cast_matrix(m->op->shared_gate)};
    cpu_input x = cpu_input_load(cpu, m->source, routers, m->op->shared ? 2 : 1);
    cpu_multiply(cpu, &x, routers[0], cpu->experts.scores, true);
    if (m->op->shared) cpu_multiply(cpu, &x, routers[1], cpu->experts.shared_scores, true);
    thread_pool_run(cpu->thread_pool, m->row_count, 8LL * m->row_count * m->expert_count,
                    run_routing_task, m);
}

/* Allocates an input for the matrices `first` and `second` at *memory, and advances *memory. */
static cpu_input allocate_input(const cpu_backend *cpu, int32_t row_count,
                                const backend_matrix *first, const backend_matrix *second,
                                uint8_t **memory) {
    cpu_input x = cpu_input_make(cpu, row_count, cpu_cast_matrix(first), *memory);
    cpu_input other = cpu_input_make(cpu, row_count, cpu_cast_matrix(second), *memory);
    for (cpu_input_format format = 0; format < INPUT_FORMAT_COUNT; format++) {
        if (!x.data[format] && !other.data[format]) continue;
        x.data[format] = *memory;
        *memory +=
            ROUND_UP((size_t)(row_count * x.block_count) * cpu_get_input_block_bytes(format), 64);
    }
    return x;
}

/* Sorts the assignments by expert with a stable counting sort, and divides them into groups. */
static void group_by_expert(moe_job *m) {
    cpu_moe_workspace *workspace = &m->cpu->experts;
    int32_t assignment_count = m->row_count * m->assignments_per_row,
            next[BACKEND_MAX_EXPERTS + 2] = {};
    for (int32_t i = 0; i < assignment_count; i++) next[workspace->by_row[i].expert + 1]++;
    uint8_t *memory = workspace->inputs;
    for (int32_t e = 0; e <= m->expert_count; e++) {
        const mlp_weights *w = e < m->expert_count ? (const mlp_weights *)m->op->experts + e
                                                   : (const mlp_weights *)m->op->shared;
        next[e + 1] += next[e];
        for (int32_t first = next[e]; first < next[e + 1]; first += MAX_CHUNK_ROWS) {
            int32_t n = MIN(MAX_CHUNK_ROWS, next[e + 1] - first);
            cpu_expert_group *group = &workspace->groups[m->group_count++];
            *group = (cpu_expert_group){w, workspace->by_expert + first};
            group->x = allocate_input(m->cpu, n, w->gate, w->up, &memory);
            group->intermediate = allocate_input(m->cpu, n, w->down, w->down, &memory);
            m->gate_panel_count = MAX(m->gate_panel_count, cpu_cast_matrix(w->gate)->panel_count);
        }
    }
    for (int32_t i = 0; i < assignment_count; i++) {
        workspace->by_expert[next[workspace->by_row[i].expert]] = workspace->by_row[i];
        workspace->by_expert[next[workspace->by_row[i].expert]++].index = i;
    }
    for (int32_t group = 0; group < m->group_count; group++) {
        for (int32_t i = 0; i < workspace->groups[group].x.row_count; i++) {
            cpu_expert_assignment *assignment =
                &workspace->by_row[workspace->groups[group].assignments[i].index];
            assignment->group = group;
            assignment->index = i;
        }
    }
}

static void run_permute_task(void *context, int32_t row) {
    const moe_job *m = context;
    const cpu_backend *cpu = m->cpu;
    alignas(64) float scratch[m->width];
    const float *normed = cpu_load_row(cpu->kernels, &m->source, row, m->width, scratch);
    for (int32_t i = 0; i < m->assignments_per_row; i++) {
        const cpu_expert_assignment *assignment =
            &cpu->experts.by_row[row * m->assignments_per_row + i];
        cpu_input_store_row(&cpu->experts.groups[assignment->group].x, assignment->index, normed);
    }
    /* Each expert adds its result to the output. */
    if (m->output.mode == OUTPUT_STORE)
        memset(cpu_get_row(cpu->buffers[m->output.buffer], row), 0, sizeof scratch);
}

/* routing_weight is applied to the intermediate activations, where rows are narrowest. */
static void run_gate_up_task(void *context, int32_t index) {
    const moe_job *m = context;
    const cpu_kernels *kernels = m->cpu->kernels;
    const cpu_expert_group *group = &m->cpu->experts.groups[index / m->gate_panel_count];
    int32_t panel = index % m->gate_panel_count;
    if (panel >= group->intermediate.block_count) return;
    cpu_panel_output gate, up;
    cpu_multiply_panel(&group->x, 0, cpu_cast_matrix(group->weights->gate), panel, &gate);
    cpu_multiply_panel(&group->x, 0, cpu_cast_matrix(group->weights->up), panel, &up);
    for (int32_t i = 0; i < group->x.row_count; i++) {
        kernels->scale_row(up.rows[i], PANEL_ROWS, group->assignments[i].routing_weight,
                           up.rows[i]);
    }
    kernels->apply_swiglu(*gate.rows, *up.rows, group->x.row_count * PANEL_ROWS);
    cpu_input_store_block(&group->intermediate, 0, panel, &gate);
}

/* A task computes a range of output columns for every expert, so per-expert outputs are never
 * materialized. */
static void run_down_task(void *context, int32_t index) {
    const moe_job *m = context;
    const cpu_backend *cpu = m->cpu;
    int32_t panel_count = m->width / PANEL_ROWS;
    int32_t first = panel_count * index / m->down_task_count,
            end = panel_count * (index + 1) / m->down_task_count;
    for (int32_t g = 0; g < m->group_count; g++) {
        const cpu_expert_group *group = &cpu->experts.groups[g];
        for (int32_t panel = first; panel < end; panel++) {
            cpu_panel_output out;
            cpu_multiply_panel(&group->intermediate, 0, cpu_cast_matrix(group->weights->down),
                               panel, &out);
            for (int32_t i = 0; i < group->intermediate.row_count; i++) {
                float *hidden =
                    cpu_get_row(cpu->buffers[m->output.buffer], group->assignments[i].row);
                cpu->kernels->store_output(out.rows[i], 1, hidden + panel * PANEL_ROWS, 0, false);
            }
        }
    }
}

void cpu_moe(compute_backend *backend, batch_pass pass, backend_input input, const moe_op *op,
             backend_output output) {
    cpu_backend *cpu = (cpu_backend *)backend;
    const cpu_matrix *router = cpu_cast_matrix(op->router);
    moe_job m = {.cpu = cpu,
                 .op = op,
                 .source = cpu_get_source(cpu, pass, input),
                 .output = output,
                 .row_count = cpu->batch->passes[pass].row_count,
                 .width = router->column_count,
                 .expert_count = router->row_count,
                 .assignments_per_row = op->active_expert_count + (op->shared != nullptr)};
    route_rows(&m);
    group_by_expert(&m);
    thread_pool_run(cpu->thread_pool, m.row_count,
                    (int64_t)m.row_count * m.assignments_per_row * m.width / 4, run_permute_task,
                    &m);
    int64_t cycles = (int64_t)m.gate_panel_count * m.width *
                     (m.row_count * m.assignments_per_row + 2 * m.group_count);
    thread_pool_run(cpu->thread_pool, m.group_count * m.gate_panel_count, 2 * cycles,
                    run_gate_up_task, &m);
    m.down_task_count =
        MIN(m.width / PANEL_ROWS, 4 * thread_pool_get_thread_count(cpu->thread_pool));
    thread_pool_run(cpu->thread_pool, m.down_task_count, cycles, run_down_task, &m);
}
