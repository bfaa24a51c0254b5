/* attention.c: attention masks, and the partitioning of attention across threads (split-KV).
 *
 * A key's tile is determined by its position, not its slot, and a query's tiles are merged in
 * ascending order. This gives batch invariance: the result is the same in prefill, tree
 * verification and plain decoding, and for any split_count. */
#include <math.h>

#include "kernels/cpu/cpu.h"

typedef struct {
    cpu_backend *cpu;
    const attention_op *op;
    const batch_sequence *seqs;
    const batch_row *rows;
    int32_t heads_per_kv_head; /* the GQA group size */
    int32_t split_count;       /* tasks among which each query group's tiles are divided */
    int32_t group_count;
    backend_buffer query, output;
} attention_job;

typedef struct {
    int32_t first, end;
} key_range;

/* The key positions that `row` attends to; in a tree, only the keys on its own path. */
static key_range get_visible_range(const attention_op *op, const batch_sequence *seq,
                                   const batch_row *row) {
    key_range range = {0, row->position + 1};
    if (!op->is_causal && seq->kind != SEQ_DECODE) range.end = seq->context_length + seq->row_count;
    if (!op->window) return range;
    range.first = MAX(0, row->position - op->window + 1);
    range.end = (int32_t)MIN(range.end, (int64_t)row->position + op->window);
    return range;
}

/* Sets a bit in `visible` for each key of the tile that `row` attends to. Returns the index after
 * the last such key. */
static int32_t build_visibility_mask(const attention_job *job, const batch_sequence *seq,
                                     const batch_row *row, int32_t first_key, uint16_t *visible) {
    key_range range = get_visible_range(job->op, seq, row);
    if (seq->kind == SEQ_DECODE) range.end = seq->context_length;
    int32_t first = MAX(range.first - first_key, 0), end = MIN(range.end - first_key, TILE_KEYS);
    for (int32_t i = 0; i < MAX_SUBTILES; i++) {
        int32_t low = MAX(first - i * SUBTILE_SLOTS, 0),
                high = MIN(end - i * SUBTILE_SLOTS, SUBTILE_SLOTS);
        visible[i] = high > 0 && low < high ? (uint16_t)((1 << high) - (1 << low)) : 0;
    }
    if (seq->kind != SEQ_DECODE) return end;
    int32_t position = seq->context_length;
    for (uint64_t ancestors_left = row->ancestors; ancestors_left;
         ancestors_left &= ancestors_left - 1, position++) {
        if (position < MAX(first_key, range.first) || position >= first_key + TILE_KEYS) continue;
        int32_t key = seq->context_length + __builtin_ctzll(ancestors_left) - first_key;
        visible[key / SUBTILE_SLOTS] |= (uint16_t)(1 << key % SUBTILE_SLOTS);
        end = key + 1;
    }
    return end;
}

static const batch_row *get_query_row(const attention_job *job, const cpu_query_group *group,
                                      int32_t query) {
    return &job->rows[job->seqs[group->seq].first_row +
                      (group->first_query + query) / job->heads_per_kv_head];
}

static float *get_query_head(const attention_job *job, const cpu_query_group *group,
                             backend_buffer buffer, int32_t query) {
    int32_t head = group->kv_head * job->heads_per_kv_head +
                   (group->first_query + query) % job->heads_per_kv_head;
    int32_t row = (int32_t)(get_query_row(job, group, query) - job->rows);
    return cpu_get_row(job->cpu->buffers[buffer], row) + head * job->op->kv.head_dim;
}

/* Stores pointers to the subtiles that hold keys [first, end), and returns their count. */
static int32_t find_subtiles(const attention_job *job, const cpu_query_group *group, int32_t first,
                             int32_t end, const uint8_t **subtiles) {
    cpu_kv kv = *(const cpu_kv *)job->op->kv.cache;
    const int32_t *pages =
        batch_get_page_tables(job->cpu->batch) + job->seqs[group->seq].first_page;
    int32_t n = 0, page_size = job->cpu->batch->page_size;
    int shift = __builtin_ctz((unsigned)page_size); /* Avoids the division in batch_get_slot. */
    for (int32_t key = first; key < end; key += SUBTILE_SLOTS) {
        int32_t slot = pages[key >> shift] << shift | (key & (page_size - 1));
        subtiles[n++] = cpu_kv_get_keys(&kv, job->op->kv.layer, group->kv_head, slot);
    }
    return n;
}

/* Sets the prefetch targets: the group's tile `index`, or the next group's first tile if there is
 * none. */
static void find_next_subtiles(const attention_job *job, const cpu_query_group *group,
                               int32_t index, cpu_key_tile *tile) {
    tile->next_subtile_count = 0;
    if (index == group->tile_count) {
        if (++group == job->cpu->groups + job->group_count) return;
        index = 0;
    }
    const batch_sequence *seq = &job->seqs[group->seq];
    int32_t first = (group->first_tile + index) * TILE_KEYS;
    int32_t end = MIN(first + TILE_KEYS, seq->context_length + seq->row_count);
    tile->next_subtile_count = find_subtiles(job, group, first, end, tile->next_subtiles);
}

static void prepare_tile(const attention_job *job, const cpu_query_group *group, int32_t index,
                         cpu_key_tile *tile) {
    const batch_sequence *seq = &job->seqs[group->seq];
    int32_t first_key = (group->first_tile + index) * TILE_KEYS, end = TILE_KEYS;
    key_range common_range = {
        get_visible_range(job->op, seq, get_query_row(job, group, group->query_count - 1)).first,
        get_visible_range(job->op, seq, get_query_row(job, group, 0)).end};
    if (seq->kind == SEQ_DECODE) { /* Tree rows are not in position order. */
        batch_row deepest = {.position = seq->context_length + BATCH_MAX_TREE_DEPTH};
        common_range =
            (key_range){get_visible_range(job->op, seq, &deepest).first, seq->context_length};
    }
    tile->is_masked = first_key < common_range.first || first_key + TILE_KEYS > common_range.end;
    if (tile->is_masked) {
        end = 1;
        for (int32_t q = 0; q < group->query_count; q++) {
            int32_t query_end = build_visibility_mask(job, seq, get_query_row(job, group, q),
                                                      first_key, tile->visible[q]);
            end = MAX(end, query_end);
        }
    }
    tile->subtile_count = find_subtiles(job, group, first_key, first_key + end, tile->subtiles);
    find_next_subtiles(job, group, index + 1, tile);
}

typedef struct {
    alignas(64) float sums[MAX_TILE_QUERIES * MAX_HEAD_DIM];
    cpu_softmax_stats merged_stats[MAX_TILE_QUERIES];
} attention_accumulator;

static void run_attention_task(void *context, int32_t index) {
    const attention_job *job = context;
    const cpu_backend *cpu = job->cpu;
    const cpu_kernels *kernels = cpu->kernels;
    const cpu_kv *kv = (const cpu_kv *)job->op->kv.cache;
    const cpu_query_group *group = &cpu->groups[index / job->split_count];
    int32_t split = index % job->split_count, n = group->query_count,
            head_dim = job->op->kv.head_dim;
    int32_t first = group->tile_count * split / job->split_count;
    int32_t end = group->tile_count * (split + 1) / job->split_count;
    if (first == end) return;

    alignas(64) int16_t queries[MAX_TILE_QUERIES * MAX_HEAD_DIM];
    float query_scales[MAX_TILE_QUERIES], log2_scale = (float)M_LOG2E * job->op->scale;
    for (int32_t q = 0; q < n; q++) {
        const float *query = get_query_head(job, group, job->query, q);
        query_scales[q] = kernels->quantize_query(kv, query, queries + q * head_dim) * log2_scale;
    }
    cpu_key_tile tile = {kv, n, .queries = queries, .query_scales = query_scales};
    attention_accumulator result;
    memset(result.sums, 0, (size_t)(n * head_dim) * sizeof(float));
    for (int32_t q = 0; q < n; q++) result.merged_stats[q] = (cpu_softmax_stats){-INFINITY, 0, 1};

    if (job->split_count == 1) {
        alignas(64) int32_t partial_outputs[MAX_TILE_QUERIES * MAX_HEAD_DIM];
        cpu_softmax_stats partial_stats[MAX_TILE_QUERIES];
        for (int32_t i = first; i < end; i++) {
            prepare_tile(job, group, i, &tile);
            kernels->compute_attention_tile(&tile, partial_stats, partial_outputs);
            kernels->merge_attention_states(partial_stats, partial_outputs, n, head_dim,
                                            result.merged_stats, result.sums);
        }
    } else {
        cpu_softmax_stats *partial_stats = cpu->partial_stats + group->first_partial;
        int32_t *partial_outputs = cpu->partial_outputs + group->first_partial * head_dim;
        for (int32_t i = first; i < end; i++) {
            prepare_tile(job, group, i, &tile);
            kernels->compute_attention_tile(&tile, partial_stats + i * n,
                                            partial_outputs + i * n * head_dim);
        }
        /* The task that finishes the group's last tile merges the partial states. */
        atomic_int *done_count = &cpu->done_tile_count[index / job->split_count];
        if (atomic_fetch_add(done_count, end - first) + end - first < group->tile_count) return;
        atomic_store(done_count, 0);
        for (int32_t i = 0; i < group->tile_count; i++) {
            kernels->merge_attention_states(partial_stats + i * n,
                                            partial_outputs + i * n * head_dim, n, head_dim,
                                            result.merged_stats, result.sums);
        }
    }
    for (int32_t q = 0; q < n; q++) {
        kernels->normalize_attention(kv, result.sums + q * head_dim, result.merged_stats[q].row_sum,
                                     get_query_head(job, group, job->output, q));
    }
}

size_t cpu_get_max_query_groups(const backend_limits *limits) {
    size_t max_heads = (size_t)limits->q_size / 64, max_kv_heads = (size_t)limits->kv_size / 64;
    return (size_t)limits->max_rows * max_heads / MAX_TILE_QUERIES +
           (size_t)limits->max_sequences * max_kv_heads;
}

static void find_tiles(const attention_job *job, cpu_query_group *group) {
    const batch_sequence *seq = &job->seqs[group->seq];
    int32_t end = 0;
    for (int32_t q = group->query_count - 1;
         q >= (seq->kind == SEQ_DECODE ? 0 : group->query_count - 1); q--) {
        end = MAX(end, get_visible_range(job->op, seq, get_query_row(job, group, q)).end);
    }
    const batch_row *earliest =
        seq->kind == SEQ_DECODE ? &job->rows[seq->first_row] : get_query_row(job, group, 0);
    group->first_tile = get_visible_range(job->op, seq, earliest).first / TILE_KEYS;
    group->tile_count = CEIL_DIV(end, TILE_KEYS) - group->first_tile;
}

void cpu_attention(compute_backend *backend, batch_pass pass, backend_buffer query,
                   const attention_op *op, backend_buffer output) {
    cpu_backend *cpu = (cpu_backend *)backend;
    attention_job job = {cpu,
                         op,
                         batch_get_sequences(cpu->batch, pass),
                         batch_get_rows(cpu->batch, pass),
                         op->head_count / op->kv.head_count,
                         1,
                         .query = query,
                         .output = output};
    int32_t group_count = 0, max_tile_count = 1;
    int64_t partial_count = 0, cycles = 0;
    for (int32_t head = 0; head < op->kv.head_count; head++) {
        for (int32_t seq = 0; seq < cpu->batch->passes[pass].sequence_count; seq++) {
            int32_t query_count = job.seqs[seq].row_count * job.heads_per_kv_head;
            for (int32_t first = 0; first < query_count; first += MAX_TILE_QUERIES) {
                cpu_query_group *group = &cpu->groups[group_count++];
                *group = (cpu_query_group){
                    seq, head, first, MIN(MAX_TILE_QUERIES, query_count - first),
                    .first_partial = (int32_t)MIN(partial_count, MAX_PARTIAL_STATES)};
                find_tiles(&job, group);
                max_tile_count = MAX(max_tile_count, group->tile_count);
                partial_count += group->tile_count * group->query_count;
                cycles += 4LL * group->tile_count * (group->query_count + 4) * op->kv.head_dim;
            }
        }
    }
    /* Split each group's keys for load balance. Storing many partial states costs more than the
     * balance gains, so the limit is lower unless some threads would be idle. */
    job.group_count = group_count;
    int32_t thread_count = thread_pool_get_thread_count(cpu->thread_pool);
    int32_t max_partial_count =
        group_count < thread_count ? MAX_PARTIAL_STATES : MAX_PARTIAL_STATES / 4;
    if (group_count && thread_count > 1 && partial_count <= max_partial_count) {
        job.split_count =
            MIN(CEIL_DIV(max_tile_count, 2), CEIL_DIV(16 * thread_count, group_count));
    }
    thread_pool_run(cpu->thread_pool, group_count * job.split_count, cycles, run_attention_task,
                    &job);
}
