/* Selection of the CPU backend's instruction set. */
#include "tests/support/testing.h"

#include <string.h>

#include "kernels/backend.h"

TEST(error_names_unknown_isa) {
    error_msg err;
    setenv("GALLOP_CPU", "sse9", 1);
    assert_int_equal(backend_cpu.get_device_count(&err), -1);
    assert_contains(err.text, "GALLOP_CPU is \"sse9\"");
    unsetenv("GALLOP_CPU");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(error_names_unknown_isa)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
