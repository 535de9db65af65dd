/* Linked into every unit test, so that CMOCKA_TEST_FILTER chooses among its cases. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

/* After what it needs. */
#include <cmocka.h>

__attribute__((constructor)) static void choose_cases(void) {
    cmocka_set_test_filter(getenv("CMOCKA_TEST_FILTER"));
}
