#include "server/protocols/meta_info.h"

#include "base/json_printf.h"

void meta_info_write_prefix(const response *res, const choice *c, int32_t token_count,
                            int32_t cached_token_count, bytes *out) {
    json_printf(out, "'id':");
    if (c->prompt->id) {
        json_write_text(out, c->prompt->id);
    } else {
        bytes_printf(out, res->request.prompts.n > 1 ? "\"%s_%d\"" : "\"%s\"", res->id,
                     (int)(c->prompt - res->request.prompts.items));
    }
    json_printf(out,
                ",'prompt_tokens':%d,'completion_tokens':%d,'cached_tokens':%d,'finish_reason':",
                (int)c->prompt->ids.n, token_count, cached_token_count);
}

void meta_info_write(const response *res, const choice *c, bytes *out) {
    const generation_summary *summary = &c->summary;
    int32_t token_count = (int32_t)c->generated.tokens.n;
    meta_info_write_prefix(res, c, token_count, summary->cached_token_count, out);
    if (c->finish_reason == CHOICE_LENGTH) {
        json_printf(out, "{'type':'length','length':%d}", token_count);
    } else if (c->finish_reason == CHOICE_ABORTED) {
        json_printf(out, "{'type':'abort','message':'Aborted','status_code':null,'err_type':null}");
    } else if (c->stop_token >= 0) {
        json_printf(out, "{'type':'stop','matched':%d}", c->stop_token);
    } else {
        json_printf(out, "{'type':'stop','matched':%s}", c->output.stop);
    }
    json_printf(out, ",'e2e_latency':%g", c->finished_s);
    if (!summary->round_count) return;
    bytes_printf(out, ",\"spec_accept_length\":%.17g,\"spec_accept_rate\":%.17g",
                 (double)token_count / summary->round_count,
                 (double)summary->accepted_count / MAX(summary->proposed_count, 1));
    json_printf(out, ",'spec_verify_ct':%d,'spec_accept_token_num':%d,'spec_draft_token_num':%d",
                summary->round_count, summary->accepted_count, summary->proposed_count);
}
