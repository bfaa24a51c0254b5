/* Drives checkpoint.h and hub.h for the Python tests.
 *   resolve MODEL [no-weights|draft|revision=REVISION]...
 *   download URL PATH [SHA256]
 *   config PATH
 *   weights|random|shapes PATH [STEP...], where each step is one of
 *     NAME:ROWS:COLS[:FIRST:N[:K]] [as=TYPE], with every Kth row, last first:
 *       writes "TYPE\n" and the float32 values
 *     check-unused */
#include <stdio.h>

#include "base/log.h"
#include "base/mem.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/hub/download.h"
#include "checkpoint/hub/hub.h"

constexpr int TILE_ROWS = 16;

/* Writes the rows to stdout, and checks that the backends' block path matches weight_read_row. */
static bool write_values(const weight_view *w, error_msg *err) {
    weight_layout layout = weight_get_layout(w);
    size_t column_count = (size_t)w->column_count;
    float *tile = mem_alloc((TILE_ROWS + 1) * column_count, sizeof *tile),
          *row = tile + TILE_ROWS * column_count;
    bool ok = true;
    for (int32_t first = 0; ok && first < w->row_count; first += TILE_ROWS) {
        int32_t row_count = MIN(TILE_ROWS, w->row_count - first);
        bool has_blocks = layout.kind != WEIGHT_LAYOUT_FLOAT;
        for (int32_t col = 0; has_blocks && col < w->column_count; col += WEIGHT_SUPER_BLOCK_COLS) {
            unpacked_block blocks[TILE_ROWS];
            weight_read_blocks(w, first, row_count, col / WEIGHT_SUPER_BLOCK_COLS, blocks);
            for (int32_t i = 0; i < row_count; i++)
                weight_dequantize_block(&layout, &blocks[i],
                                        MIN(WEIGHT_SUPER_BLOCK_COLS, w->column_count - col),
                                        tile + (size_t)i * column_count + col);
        }
        for (int32_t i = 0; ok && i < row_count; i++) {
            weight_read_row(w, first + i, row);
            ok = !has_blocks ||
                 memcmp((void *)row, (void *)(tile + (size_t)i * column_count),
                        column_count * sizeof *row) == 0 ||
                 error_set(err, "the unpacked blocks of row %d differ from its values", first + i);
            fwrite(row, sizeof *row, column_count, stdout);
        }
    }
    free(tile);
    return ok;
}

static bool write_tensor(checkpoint *c, char *step, const char *as_type, error_msg *err) {
    const char *name = strsep(&step, ":");
    int32_t sizes[5] = {};
    for (size_t i = 0; step && i < COUNT_OF(sizes); i++)
        sizes[i] = (int32_t)strtol(strsep(&step, ":"), nullptr, 10);
    weight_view w;
    if (!checkpoint_get_tensor(c, name, sizes[0], sizes[1], &w, err)) return false;
    for (weight_type type = 0; as_type && type < WEIGHT_TYPE_COUNT; type++)
        if (strcmp(as_type, weight_get_type_name(type)) == 0)
            w = weight_make_quantized_view(&w, type);
    if (sizes[3]) w = weight_slice_columns(&w, sizes[2], sizes[3]);
    int_vec rows = {};
    for (int32_t row = w.row_count - 1; sizes[4] && row >= 0; row -= sizes[4]) vec_push(&rows, row);
    if (rows.n) w = weight_select_rows(&w, rows.items, (int32_t)rows.n);
    puts(weight_get_type_name(w.type));
    bool ok = !w.data || write_values(&w, err);
    vec_free(&rows);
    return ok;
}

static bool print_and_free(char *text) {
    bool ok = text && puts(text) >= 0;
    free(text);
    return ok;
}

static bool resolve_model(char **args, error_msg *err) {
    hub_query query = {*args++};
    for (; *args; args++) {
        if (strcmp(*args, "no-weights") == 0) query.scope = HUB_NO_WEIGHTS;
        if (strcmp(*args, "draft") == 0) query.is_draft = true;
        if (strncmp(*args, "revision=", 9) == 0) query.revision = *args + 9;
    }
    hub_model *model = hub_open(query, err);
    bool ok = model && hub_download_weights(model, err) && puts(hub_get_path(model)) >= 0;
    hub_close(model);
    return ok;
}

static bool run_command(const char *command, char **args, error_msg *err) {
    if (strcmp(command, "resolve") == 0) return resolve_model(args, err);
    if (strcmp(command, "download") == 0) return download_file(args[0], args[1], args[2], err);

    checkpoint_mode mode = strcmp(command, "weights") == 0  ? CHECKPOINT_WEIGHTS
                           : strcmp(command, "random") == 0 ? CHECKPOINT_RANDOM
                                                            : CHECKPOINT_SHAPES;
    checkpoint *c = checkpoint_open(*args++, mode, err);
    bool ok = c && (strcmp(command, "config") != 0 ||
                    print_and_free(cJSON_Print(checkpoint_get_config(c))));
    while (ok && *args) {
        char *step = *args++;
        const char *as_type = *args && strncmp(*args, "as=", 3) == 0 ? *args++ + 3 : nullptr;
        ok = strcmp(step, "check-unused") == 0 ? checkpoint_check_unused_tensors(c, err)
                                               : write_tensor(c, step, as_type, err);
    }
    checkpoint_close(c);
    return ok;
}

int main(int argc, char **argv) {
    error_msg err;
    if (argc < 3) return 2;
    if (run_command(argv[1], argv + 2, &err)) return 0;
    log_error("%s", err.text);
    return 1;
}
