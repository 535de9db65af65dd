/* Errors: a code, and one line that says what was being done and to which file, key or peer. */
#pragma once

#define MN_PRINTF(format_index, first_argument)                                                    \
    __attribute__((format(printf, format_index, first_argument)))

/* The public codes in client/monsoon.h have the same values. */
enum mn_code {
    MN_OK = 0,
    MN_EINVAL,     /* bad input from a user, a file or a peer */
    MN_ENOMEM,     /* host or device memory ran out */
    MN_EIO,        /* the system refused */
    MN_ETIMEOUT,   /* a deadline passed; the call can be repeated */
    MN_ECLUSTER,   /* the job or the cluster is gone */
    MN_EWITHDRAWN, /* the work at hand no longer counts */
    MN_EMISMATCH,  /* tasks have declared different models */
    MN_ELOST,      /* the scheduler has been silent for too long */
    MN_EDEVICE,    /* a compute library or device failed */
    MN_EUSAGE,     /* a wrong command line */
};

struct mn_error {
    int code;
    char text[1024];
};

void mn_error_set(struct mn_error *err, int code, const char *format, ...) MN_PRINTF(3, 4);
void mn_error_set_errno(struct mn_error *err, const char *format, ...) MN_PRINTF(2, 3);

/* Puts "<context>: " before the error's text, and returns its code. */
int mn_error_prefix(struct mn_error *err, const char *format, ...) MN_PRINTF(2, 3);

/* Fill `err` and evaluate to the code. They are macros so that static analysis sees the value.
 * Control characters in the text are replaced, which keeps it one line whatever it quotes. */
#define mn_fail(err, code, ...) (mn_error_set(err, code, __VA_ARGS__), (code))
#define mn_fail_errno(err, ...) (mn_error_set_errno(err, __VA_ARGS__), MN_EIO)

/* Returns from the calling function unless `call` gives MN_OK. */
#define MN_TRY(call)                                                                               \
    do {                                                                                           \
        int mn_try_code = (call);                                                                  \
        if (mn_try_code != MN_OK) return mn_try_code;                                              \
    } while (0)
