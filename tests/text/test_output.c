/* Each case is fed whole, byte by byte and in random chunks, and must produce the same parts. */
#include "tests/support/testing.h"
#include "text/output/output.h"

#define REPLACEMENT "\xef\xbf\xbd"

static cJSON *tools;

static void format_parts(const output *o, bytes *out) {
    for (size_t i = 0; i < o->parts.n; i++) {
        const output_part *part = &o->parts.items[i];
        const char *label = part->kind == PART_REASONING ? "think" : "text";
        bytes_printf(out, "%s(%s)", part->name ? part->name : label, bytes_text(&part->text));
        assert_int_equal(utf8_get_valid_length(part->text.data, part->text.n), part->text.n);
    }
}

/* In `input` and `parts`, ' is replaced by ". */
static void assert_parts(output_rules rules, const char *input, const char *parts) {
    char *text = mem_strdup(input), *expected = mem_strdup(parts);
    for (char *c; (c = strchr(text, '\'')) || (c = strchr(expected, '\''));) *c = '"';
    rules.tools = tools;
    size_t n = strlen(text);
    for (uint64_t trial = 0, seed = 0; trial < 200; trial++) {
        output o = {rules};
        bytes actual = {};
        for (size_t at = 0, chunk_length; at < n; at += chunk_length) {
            chunk_length = trial == 0 ? n : trial == 1 ? 1 : (size_t)random_below(&seed, 20) + 1;
            chunk_length = MIN(chunk_length, n - at);
            bool is_open = output_feed(&o, text + at, chunk_length);
            format_parts(&o, &actual); /* Asserts valid UTF-8 after every chunk. */
            if (!is_open) break;
        }
        output_finish(&o);
        bytes_truncate(&actual, 0);
        format_parts(&o, &actual);
        if (o.stop) bytes_printf(&actual, "stop(%s)", o.stop);
        assert_string_equal(bytes_text(&actual), expected);
        bytes_free(&actual);
        output_free(&o);
    }
    free(text);
    free(expected);
}

#define STOPS(...)                                                                                 \
    .stops = (const char *[]){__VA_ARGS__}, .stop_count = COUNT_OF(((const char *[]){__VA_ARGS__}))

TEST(plain_text_is_unchanged) {
    assert_parts((output_rules){}, " <think>東京</think> 🌸 <tool_call>\n",
                 "text( <think>東京</think> 🌸 <tool_call>\n)");
}

/* The expected values are Python's bytes.decode(errors="replace"). */
TEST(invalid_utf8_is_replaced_as_in_python) {
    output_rules plain = {};
    assert_parts(plain, "a\xf0\x9f\x8c!", "text(a" REPLACEMENT "!)");
    assert_parts(plain, "\x80\xbfz\xc0\xaf",
                 "text(" REPLACEMENT REPLACEMENT "z" REPLACEMENT REPLACEMENT ")");
    assert_parts(plain, "\xed\xa0\x80\xe0\x80",
                 "text(" REPLACEMENT REPLACEMENT REPLACEMENT REPLACEMENT REPLACEMENT ")");
    assert_parts(plain, "\xf4\x90\xe6\x9d\xe6\x9d\xb1\xe6\x9d",
                 "text(" REPLACEMENT REPLACEMENT REPLACEMENT "東" REPLACEMENT ")");
}

TEST(the_stop_string_that_ends_first_wins) {
    assert_parts((output_rules){STOPS("abcd", "bc")}, "xabcd", "text(xa)stop(bc)");
    assert_parts((output_rules){STOPS("c", "abc")}, "xabcd", "text(x)stop(abc)");
    assert_parts((output_rules){STOPS("aab")}, "aaaab!", "text(aa)stop(aab)");
    assert_parts((output_rules){STOPS("京都")}, "東京 京都", "text(東京 )stop(京都)");
    assert_parts((output_rules){STOPS("END"), .keeps_stop = true}, "aEND b", "text(aEND)stop(END)");
}

TEST(partial_stop_string_is_flushed_as_text) {
    assert_parts((output_rules){STOPS("END")}, "the EN", "text(the EN)");
}

TEST(reasoning_is_separated_from_text) {
    output_rules may_open = {THINKING_MAY_OPEN}, open = {THINKING_OPEN};
    assert_parts(may_open, "\n<think>\nhm, a < b\n\nyes\n</think>\n\n  42\n",
                 "think(hm, a < b\n\nyes)text(  42\n)");
    assert_parts(may_open, "<think>\n\n</think>\n\nhi", "text(hi)");
    assert_parts(may_open, "say <think>x</think>", "text(say <think>x</think>)");
    assert_parts(may_open, "<thin", "text(<thin)");
    assert_parts(open, "so </think>b</think>", "think(so)text(b</think>)");
    assert_parts(open, "cut </thi", "think(cut </thi)");
}

TEST(stop_strings_do_not_match_in_reasoning_or_calls) {
    assert_parts(
        (output_rules){THINKING_MAY_OPEN, TOOLS_JSON, STOPS("x", "\n\n")},
        "<think>x\n\nx</think>\n\n<tool_call>{'name':'f','arguments':{'x':1}}</tool_call>a x",
        "think(x\n\nx)f({'x':1})text(a )stop(x)");
}

TEST(json_arguments_are_passed_verbatim) {
    output_rules json = {.tool_format = TOOLS_JSON};
    assert_parts(
        json,
        "Sure.\n<tool_call>\n{'name': 'f', 'arguments': {'a': [1.0, {'b': '}\\'</tool_call>'}]}}\n"
        "</tool_call>\n<tool_call>\n{'arguments': {'c': '東'}, 'name': 'g'}\n</tool_call>\n",
        "text(Sure.)f({'a': [1.0, {'b': '}\\'</tool_call>'}]})g({'c': '東'})");
    json.has_one_call = true;
    assert_parts(json, "<tool_call>{'name':'f'}</tool_call><tool_call>{'name':'g'}</tool_call>",
                 "f({})");
}

TEST(malformed_json_calls_are_repaired) {
    output_rules json = {.tool_format = TOOLS_JSON};
    assert_parts(json, "<tool_call>{'name':'f','arguments':null}</tool_call>", "f({})");
    assert_parts(json, "<tool_call>{'name':'f','arguments':'{\\'a\\':1}'}</tool_call>",
                 "f({'a':1})");
    assert_parts(json, "<tool_call>{'name':'f','arguments':{'a':'x\ny'}\n</tool_call>",
                 "f({'a':'x\\ny'})");
    assert_parts(json, "<tool_call>{'name':'f','arguments':{}}}", "f({})");
}

TEST(call_without_a_name_is_text) {
    output_rules json = {.tool_format = TOOLS_JSON, STOPS("zz")};
    assert_parts(json, "Use <tool_call> tags </tool_call> \n",
                 "text(Use <tool_call> tags </tool_call> \n)");
    assert_parts(json, "a\n<tool_call>\n{'na", "text(a\n<tool_call>\n{'na)");
    assert_parts(json, "<tool_call>{'zz': 1}", "text(<tool_call>{')stop(zz)");
    assert_parts(json, "<tool_call>{'name':'f','arguments':{'a':'cu", "f({'a':'cu)");
}

TEST(xml_values_take_the_types_of_the_schema) {
    output_rules xml = {.tool_format = TOOLS_XML};
    assert_parts(
        xml,
        "Ok\n\n<tool_call>\n<function=f>\n<parameter=s>\n12\n</parameter>\n<parameter=n>\n1.50\n"
        "</parameter>\n<parameter=b>\nTrue\n</parameter>\n<parameter=list>\n[1, "
        "'a']\n</parameter>\n"
        "<parameter=maybe>\n7\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=g>\n</function>\n</tool_call>",
        "text(Ok)f({'s': '12', 'n': 1.50, 'b': true, 'list': [1,'a'], 'maybe': '7'})g({})");
    assert_parts(xml,
                 "<tool_call><function=f><parameter=s>\n\n  <b>'東'</b>\n\n</parameter>"
                 "<parameter=maybe>None</parameter><parameter=n>\nmany\n</function></tool_call>",
                 "f({'s': '\\n  <b>\\'東\\'</b>\\n', 'maybe': null, 'n': 'many'})");
}

TEST(xml_types_are_found_through_references_and_enums) {
    assert_parts(
        (output_rules){.tool_format = TOOLS_XML},
        "<tool_call><function=f><parameter=code>1</parameter><parameter=loop>1</parameter></"
        "function>",
        "f({'code': '1', 'loop': 1})");
}

TEST(a_tag_inside_json_output_is_text) {
    output_rules json_or_call = {.tool_format = TOOLS_JSON, .text_is_json = true};
    assert_parts(json_or_call, "['<tool_call>{\\'name\\'', 1] ",
                 "text(['<tool_call>{\\'name\\'', 1] )");
    assert_parts(json_or_call, "'<tool_call>{'name':'g'}", "text('<tool_call>{'name':'g'})");
    assert_parts(json_or_call, "\n<tool_call>{'name':'g'}</tool_call><tool_call>{'name':'f'}",
                 "g({})f({})");
}

TEST(llama_json_is_a_call_only_if_it_names_a_tool) {
    output_rules llama = {.tool_format = TOOLS_LLAMA};
    assert_parts(llama,
                 "{'name': 'f', 'parameters': {'s': 'x'}}; {'type': 'function', 'name': 'g'}",
                 "f({'s': 'x'})g({})");
    assert_parts(llama, " {'name': 'Ada', 'age': 3}", "text( {'name': 'Ada', 'age': 3})");
    assert_parts(llama, "{'age': 3, 'name': 'f'}", "text({'age': 3, 'name': 'f'})");
    assert_parts(llama, "Try {'name': 'f'}", "text(Try {'name': 'f'})");
}

TEST(arguments_are_streamed_incrementally) {
    const char *starts[] = {[TOOLS_JSON] =
                                "<tool_call>{\"name\": \"f\", \"arguments\": {\"s\": \"long",
                            [TOOLS_XML] = "<tool_call>\n<function=f>\n<parameter=s>\nlong",
                            [TOOLS_LLAMA] = "{\"name\": \"f\", \"parameters\": {\"s\": \"long"};
    for (tool_format format = TOOLS_JSON; format <= TOOLS_LLAMA; format++) {
        output o = {{.tool_format = format, .tools = tools}};
        output_feed(&o, starts[format], strlen(starts[format]));
        assert_int_equal(o.parts.n, 1);
        assert_string_equal(bytes_text(&o.parts.items[0].text), "{\"s\": \"long");
        output_free(&o);
    }
}

int main(void) {
    tools = cJSON_Parse(
        "[{\"function\":{\"name\":\"g\"}},{\"function\":{\"name\":\"f\","
        "\"parameters\":{\"$defs\":{\"Code\":{\"enum\":[\"1\",\"2\"]},"
        "\"Loop\":{\"anyOf\":[{\"$ref\":\"#/$defs/Loop\"},{\"$ref\":\"#/$defs/Loop\"}]}},"
        "\"properties\":{\"code\":{\"allOf\":[{\"$ref\":\"#/$defs/Code\"}]},"
        "\"loop\":{\"$ref\":\"#/$defs/Loop\"},"
        "\"s\":{\"type\":\"string\"},"
        "\"n\":{\"type\":\"number\"},\"b\":{\"type\":\"boolean\"},"
        "\"maybe\":{\"anyOf\":[{\"type\":\"string\"},{\"type\":\"null\"}]}}}}}]");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(plain_text_is_unchanged),
        cmocka_unit_test(invalid_utf8_is_replaced_as_in_python),
        cmocka_unit_test(the_stop_string_that_ends_first_wins),
        cmocka_unit_test(partial_stop_string_is_flushed_as_text),
        cmocka_unit_test(reasoning_is_separated_from_text),
        cmocka_unit_test(stop_strings_do_not_match_in_reasoning_or_calls),
        cmocka_unit_test(json_arguments_are_passed_verbatim),
        cmocka_unit_test(malformed_json_calls_are_repaired),
        cmocka_unit_test(call_without_a_name_is_text),
        cmocka_unit_test(xml_values_take_the_types_of_the_schema),
        cmocka_unit_test(xml_types_are_found_through_references_and_enums),
        cmocka_unit_test(a_tag_inside_json_output_is_text),
        cmocka_unit_test(llama_json_is_a_call_only_if_it_names_a_tool),
        cmocka_unit_test(arguments_are_streamed_incrementally),
    };
    int failed_count = cmocka_run_group_tests(tests, nullptr, nullptr);
    cJSON_Delete(tools);
    return failed_count;
}
