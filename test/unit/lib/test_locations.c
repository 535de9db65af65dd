/* URLs as people write them, and what may be shown of them. */
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/storage/redact.h"
#include "lib/storage/url.h"
#include "support/unit.h"
#include "worker/runner/inputs.h"

static struct mn_error err;

static void assert_made(char *made, const char *expected) {
    assert_string_equal(made, expected);
    free(made);
}

static void test_a_colon_alone_does_not_make_a_url(void **state) {
    (void)state;
    static const char *const local[][2] = {
        {"run:1/db", "run:1/db"},       {"s3:bucket", "s3:bucket"},
        {"a%20b?c", "a%20b?c"},         {"file:db", "db"},
        {"file:/a/b", "/a/b"},          {"FILE:///a%20b%00%", "/a b%00%"},
        {"file://localhost/a?", "/a?"}, {"/http://a", "/http://a"}};
    for (size_t i = 0; i < MN_COUNT(local); i++) {
        assert_false(mn_url_is_remote(local[i][0]));
        assert_ok(mn_url_check(local[i][0], &err), &err);
        assert_made(mn_url_local_path(local[i][0]), local[i][1]);
    }
    assert_true(mn_url_is_remote("hdfs:/a") && mn_url_is_remote("gs://a"));
}

static void test_a_flawed_url_is_explained(void **state) {
    (void)state;
    static const char *const cases[][2] = {{"", "empty"},
                                           {"gs://a/b", "known schemes"},
                                           {"file://data/a", "three slashes"},
                                           {"s3:///key", "bucket"},
                                           {"s3://a b/key", "bucket"},
                                           {"s3://id:se/cret@bucket/key", "s3://***@bucket/key: "},
                                           {"http:/a", "no host"},
                                           {"hdfs://cluster", "no path"}};
    for (size_t i = 0; i < MN_COUNT(cases); i++) {
        assert_int_equal(mn_url_check(cases[i][0], &err), MN_EINVAL);
        mn_test_assert_contains(err.text, cases[i][1]);
    }
}

static void test_names_are_joined_by_each_schemes_rules(void **state) {
    (void)state;
    assert_made(mn_url_join("http://h/a/?k=v", "b c/#?%"), "http://h/a/b%20c/%23%3F%25?k=v");
    assert_made(mn_url_join("s3://bucket", "b c/#?%"), "s3://bucket/b c/#?%");
    assert_made(mn_url_join("/", "b%"), "/b%");
    assert_made(mn_url_beside("s3://b/x/y/list", "./../z"), "s3://b/x/z");
    assert_made(mn_url_beside("http://h/list?k=v", "z"), "http://h/z?k=v");
    assert_made(mn_url_name("http://h/a%20b//?k=/v"), "a b");
    assert_made(mn_url_name("http://name:word@host:80"), "host");
}

static void test_an_input_is_named_inside_the_folder(void **state) {
    (void)state;
    struct mn_input input;
    assert_ok(mn_input_parse("s3://b/a#1#data/train", &input, &err), &err);
    assert_made(input.location, "s3://b/a#1");
    assert_made(input.name, "data/train");
    static const char *const wrong[] = {"a#", "a#/b", "a#../b", "a#b/..", "a#b//c", "..", "#a"};
    for (size_t i = 0; i < MN_COUNT(wrong); i++)
        assert_int_equal(mn_input_parse(wrong[i], &input, &err), MN_EINVAL);
}

static void test_credentials_are_hidden(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"--input=https://me:p@ss@host/a@b#name", "--input=https://***@host/a@b#name"},
        {"http://h/a?X-Amz-Signature=12&v=3&sig=4#n",
         "http://h/a?X-Amz-Signature=***&v=3&sig=***#n"},
        {"hdfs:/a?delegation=12 b", "hdfs:/a?delegation=*** b"},
        {"AWS_SECRET_ACCESS_KEY=a b", "AWS_SECRET_ACCESS_KEY=***"},
        {"run HF_TOKEN='a b' --api-key c --db.password=d e",
         "run HF_TOKEN=*** --api-key *** --db.password=*** e"},
        {"a OPENAI_KEY=b DB_PASS=c MYSQL_PWD=d X_CREDENTIALS=e --apiToken f",
         "a OPENAI_KEY=*** DB_PASS=*** MYSQL_PWD=*** X_CREDENTIALS=*** --apiToken ***"},
        {"curl -H 'Authorization: Bearer a.b' c", "curl -H 'Authorization: Bearer ***' c"},
        {"URL=http://a@h", "URL=http://***@h"}};
    for (size_t i = 0; i < MN_COUNT(cases); i++) {
        assert_made(mn_redact(cases[i][0]), cases[i][1]);
        assert_made(mn_redact(cases[i][1]), cases[i][1]);
    }
    static const char *const harmless[] = {"--max-tokens=5",
                                           "PWD=/a",
                                           "--sort_key=a",
                                           "BYPASS=1",
                                           "TOKEN_FILE=/a",
                                           "the token is",
                                           "http://h:80/a@b?v=1",
                                           "s3://b/token=1/a",
                                           "://",
                                           "--token --verbose",
                                           "http://[::1]/a@b"};
    for (size_t i = 0; i < MN_COUNT(harmless); i++)
        assert_made(mn_redact(harmless[i]), harmless[i]);
}

static void test_output_loses_only_what_is_known_to_be_secret(void **state) {
    (void)state;
    setenv("SOME_TOKEN", "hunter22", 1);
    setenv("OTHER_TOKEN", "1", 1);
    assert_made(mn_redact_output("1 hunter22hunter22 token=7 http://a:b@h"),
                "1 ****** token=7 http://***@h");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_colon_alone_does_not_make_a_url),
        cmocka_unit_test(test_a_flawed_url_is_explained),
        cmocka_unit_test(test_names_are_joined_by_each_schemes_rules),
        cmocka_unit_test(test_an_input_is_named_inside_the_folder),
        cmocka_unit_test(test_credentials_are_hidden),
        cmocka_unit_test(test_output_loses_only_what_is_known_to_be_secret),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
