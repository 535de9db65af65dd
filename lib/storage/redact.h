/* Keeps credentials out of what is shown or kept. Each function returns a copy for the caller to
 * free, with *** in place of each credential. The errors of storage/ need neither. */
#pragma once

/* For a URL, an argument, a NAME=VALUE or a whole command line. Hides a URL's user and password,
 * its query's tokens and signatures, and the value of any name such as AWS_SECRET_ACCESS_KEY or
 * --password. It reads nothing but `text`, so a core may call it. */
char *mn_redact(const char *text);

/* For a line that a program printed. Hides the credentials in URLs, and the values of this
 * process's secret variables wherever they appear. */
char *mn_redact_output(const char *line);

/* Hides each occurrence of one secret, which may be NULL. */
char *mn_redact_value(const char *text, const char *secret);
