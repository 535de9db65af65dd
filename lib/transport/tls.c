/* OpenSSL reaches the socket through two buffers of ours, so that one system call moves many
 * records. Its own read-ahead would do that too, but shifts its whole buffer after each record. */
#include "lib/transport/tls.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"

enum {
    RECORD_BYTES = SSL3_RT_MAX_PLAIN_LENGTH,
    SEALED_RECORD_BYTES = RECORD_BYTES + 256,
    /* It stays in the cache, and is under the size for which malloc maps fresh pages. */
    BUFFER_BYTES = 7 * SEALED_RECORD_BYTES,
    JOINED_BYTES = 4096, /* parts that fit in this share a record */
    /* RFC 8446 allows AES-GCM 2^24.5 records under one key. */
    RECORDS_PER_KEY = 1 << 16,
    EXIT_PATIENCE_MS = 1000,
};

/* It has memory only while it holds something, so an idle connection costs little. */
struct buffer {
    char *bytes;
    size_t start, end;
};

struct mn_tls {
    int fd;
    SSL *ssl;
    const struct mn_cluster *cluster;
    uint64_t server;
    struct mn_preshared_key key;
    struct buffer in, out;
    size_t records; /* under the present key */
    bool is_open, is_broken;
    bool is_drained;    /* the socket has given all that it had, in this call */
    bool awaits_socket; /* that is why OpenSSL stopped */
};

static struct {
    pthread_once_t once;
    SSL_CTX *context; /* NULL if it could not be made */
    BIO_METHOD *method;
    pid_t pid;
    atomic_int users;
    atomic_bool is_exiting;
} shared = {.once = PTHREAD_ONCE_INIT};

/* OpenSSL frees its tables at exit, when a session that was never closed still has its threads.
 * This handler is registered after OpenSSL's, and so runs before it. */
static void stop_using_openssl(void) {
    shared.is_exiting = true;
    int64_t end_ms = mn_now_ms() + EXIT_PATIENCE_MS;
    while (getpid() == shared.pid && shared.users > 0 && mn_now_ms() < end_ms) sched_yield();
}

/* Returns whether OpenSSL may be called. Either way, `leave` follows. */
static bool enter(void) {
    shared.users++;
    return !shared.is_exiting;
}

static void leave(void) {
    shared.users--;
}

static bool has_room(struct buffer *buffer) {
    if (!buffer->bytes) buffer->bytes = malloc(BUFFER_BYTES);
    return buffer->bytes != NULL;
}

static void release_if_empty(struct buffer *buffer) {
    if (buffer->start < buffer->end) return;
    free(buffer->bytes);
    *buffer = (struct buffer){0};
}

static int give_to_openssl(BIO *bio, char *bytes, size_t size, size_t *given) {
    struct mn_tls *tls = BIO_get_data(bio);
    struct buffer *in = &tls->in;
    BIO_clear_retry_flags(bio);
    if (in->start == in->end && !tls->is_drained) {
        if (!has_room(in)) return 0;
        ssize_t count = recv(tls->fd, in->bytes, BUFFER_BYTES, 0);
        if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) return 0;
        *in = (struct buffer){in->bytes, 0, (size_t)MN_MAX(count, 0)};
        tls->is_drained = count < BUFFER_BYTES;
    }
    *given = MN_MIN(size, in->end - in->start);
    tls->awaits_socket = *given == 0;
    if (tls->awaits_socket) {
        BIO_set_retry_read(bio);
        return 0;
    }
    memcpy(bytes, in->bytes + in->start, *given);
    in->start += *given;
    return 1;
}

/* It never asks OpenSSL to try again, since a record is begun only where it fits. */
static int take_from_openssl(BIO *bio, const char *bytes, size_t size, size_t *taken) {
    struct buffer *out = &((struct mn_tls *)BIO_get_data(bio))->out;
    if (size > BUFFER_BYTES - out->end || !has_room(out)) return 0;
    memcpy(out->bytes + out->end, bytes, size);
    out->end += *taken = size;
    return 1;
}

static long control(BIO *bio, int command, long number, void *pointer) {
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static SSL_SESSION *session_for(SSL *ssl, const struct mn_preshared_key *key) {
    static const uint8_t aes_128_gcm_sha256[] = {0x13, 0x01};
    const SSL_CIPHER *cipher = SSL_CIPHER_find(ssl, aes_128_gcm_sha256);
    SSL_SESSION *session = cipher ? SSL_SESSION_new() : NULL;
    if (session && SSL_SESSION_set1_master_key(session, key->key, sizeof key->key) &&
        SSL_SESSION_set_cipher(session, cipher) &&
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
        return session;
    SSL_SESSION_free(session);
    return NULL;
}

static int offer_key(SSL *ssl, const EVP_MD *digest, const uint8_t **identity, size_t *size,
                     SSL_SESSION **session) {
    (void)digest;
    const struct mn_tls *tls = SSL_get_app_data(ssl);
    *identity = tls->key.identity;
    *size = sizeof tls->key.identity;
    return (*session = session_for(ssl, &tls->key)) != NULL;
}

/* A failure ends the handshake, so the job is that of the one key which OpenSSL goes on to check.
 */
static int find_key(SSL *ssl, const uint8_t *identity, size_t size, SSL_SESSION **session) {
    struct mn_tls *tls = SSL_get_app_data(ssl);
    if (size != sizeof tls->key.identity) return 0;
    memcpy(tls->key.identity, identity, size);
    return mn_preshared_key_find(tls->cluster, tls->server, &tls->key) &&
           (*session = session_for(ssl, &tls->key)) != NULL;
}

static void set_up(void) {
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    shared.method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "monsoon");
    shared.pid = getpid();
    atexit(stop_using_openssl);
    if (!context || !shared.method || !BIO_meth_set_read_ex(shared.method, give_to_openssl) ||
        !BIO_meth_set_write_ex(shared.method, take_from_openssl) ||
        !BIO_meth_set_ctrl(shared.method, control) ||
        !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
        !SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") ||
        !SSL_CTX_set1_groups_list(context, "X25519:P-256") ||
        !SSL_CTX_set_num_tickets(context, 0) || !SSL_CTX_set_block_padding(context, 0)) {
        SSL_CTX_free(context);
        return;
    }
    SSL_CTX_clear_options(context, SSL_OP_ENABLE_MIDDLEBOX_COMPAT | SSL_OP_ALLOW_NO_DHE_KEX);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_psk_use_session_callback(context, offer_key);
    SSL_CTX_set_psk_find_session_callback(context, find_key);
    shared.context = context;
}

static bool start(struct mn_tls *tls, bool dials) {
    pthread_once(&shared.once, set_up);
    if (!shared.context || (dials && !mn_preshared_key_draw(tls->cluster, tls->server, &tls->key)))
        return false;
    BIO *bio = (tls->ssl = SSL_new(shared.context)) ? BIO_new(shared.method) : NULL;
    if (!bio) return false;
    BIO_set_data(bio, tls);
    BIO_set_init(bio, 1);
    SSL_set_bio(tls->ssl, bio, bio);
    (dials ? SSL_set_connect_state : SSL_set_accept_state)(tls->ssl);
    if (dials) SSL_set_verify(tls->ssl, SSL_VERIFY_PEER, NULL); /* and it trusts no certificate */
    return SSL_set_app_data(tls->ssl, tls);
}

static struct mn_tls *make(int fd, const struct mn_cluster *cluster, uint64_t server, bool dials) {
    struct mn_tls *tls = mn_alloc(1, sizeof *tls);
    *tls = (struct mn_tls){fd, .cluster = cluster, .server = server};
    bool is_started = enter() && start(tls, dials);
    leave();
    if (is_started) return tls;
    mn_tls_free(tls);
    return NULL;
}

struct mn_tls *mn_tls_dial(int fd, const struct mn_cluster *cluster, uint64_t server) {
    return make(fd, cluster, server, true);
}

struct mn_tls *mn_tls_accept(int fd, const struct mn_cluster *cluster, uint64_t server) {
    return make(fd, cluster, server, false);
}

void mn_tls_free(struct mn_tls *tls) {
    if (!tls) return;
    if (enter()) SSL_free(tls->ssl);
    leave();
    free(tls->in.bytes);
    free(tls->out.bytes);
    explicit_bzero(&tls->key, sizeof tls->key);
    free(tls);
}

bool mn_tls_is_open(const struct mn_tls *tls) {
    return tls->is_open;
}

uint64_t mn_tls_job(const struct mn_tls *tls) {
    return tls->key.job;
}

bool mn_tls_has_unsent(const struct mn_tls *tls) {
    return tls->out.start < tls->out.end;
}

/* For a call of OpenSSL's that has not succeeded. The thread's errors may be read by Python's own
 * use of the library, so ours are taken out. */
static void note_stop(struct mn_tls *tls) {
    tls->is_broken |= !tls->awaits_socket;
    tls->awaits_socket = false;
    if (tls->is_broken) ERR_clear_error();
}

/* Returns whether data can be moved. */
static bool shake_hands(struct mn_tls *tls) {
    if (tls->is_open || tls->is_broken) return !tls->is_broken;
    if (SSL_do_handshake(tls->ssl) != 1)
        note_stop(tls);
    else if (SSL_session_reused(tls->ssl)) /* which says that the key was used */
        tls->is_open = true;
    else
        tls->is_broken = true;
    return tls->is_open;
}

/* Returns whether all has gone. */
static bool flush(struct mn_tls *tls) {
    struct buffer *out = &tls->out;
    if (out->start < out->end) {
        ssize_t count = send(tls->fd, out->bytes + out->start, out->end - out->start, MSG_NOSIGNAL);
        tls->is_broken |= count < 0 && errno != EAGAIN && errno != EINTR;
        out->start += (size_t)MN_MAX(count, 0);
    }
    if (out->start < out->end) return false;
    out->start = out->end = 0;
    return true;
}

/* Returns false if there is no room for the record just now. */
static bool seal(struct mn_tls *tls, const void *bytes, size_t size) {
    if (tls->out.end + size + SEALED_RECORD_BYTES - RECORD_BYTES > BUFFER_BYTES && !flush(tls))
        return false;
    bool is_key_spent = ++tls->records % RECORDS_PER_KEY == 0;
    if ((!is_key_spent || SSL_key_update(tls->ssl, SSL_KEY_UPDATE_NOT_REQUESTED)) &&
        SSL_write(tls->ssl, bytes, (int)size) == (int)size)
        return true;
    note_stop(tls);
    return false;
}

static size_t seal_parts(struct mn_tls *tls, const struct iovec *parts, size_t count) {
    char joined[JOINED_BYTES];
    size_t taken = 0;
    for (size_t i = 0, at = 0; i < count;) {
        const char *bytes = joined;
        size_t size = 0;
        for (; i < count && parts[i].iov_len - at <= sizeof joined - size; i++, at = 0) {
            if (parts[i].iov_len == at) continue;
            memcpy(joined + size, (char *)parts[i].iov_base + at, parts[i].iov_len - at);
            size += parts[i].iov_len - at;
        }
        if (size == 0 && i < count) {
            bytes = (char *)parts[i].iov_base + at;
            at += size = MN_MIN(parts[i].iov_len - at, RECORD_BYTES);
        }
        if (size == 0 || !seal(tls, bytes, size)) break;
        taken += size;
    }
    return taken;
}

ssize_t mn_tls_write(struct mn_tls *tls, const struct iovec *parts, size_t count) {
    tls->is_broken |= !enter();
    tls->is_drained = true; /* what has come is left for a read, which the socket will prompt */
    size_t taken = shake_hands(tls) ? seal_parts(tls, parts, count) : 0;
    leave();
    flush(tls);
    release_if_empty(&tls->out);
    return tls->is_broken ? -1 : (ssize_t)taken;
}

/* Returns whether the place is full. */
static bool fill(struct mn_tls *tls, struct iovec place, size_t *total) {
    for (size_t at = 0, size; at < place.iov_len; at += size, *total += size) {
        if (SSL_read_ex(tls->ssl, (char *)place.iov_base + at, place.iov_len - at, &size)) continue;
        note_stop(tls);
        return false;
    }
    return true;
}

/* What came before a break is given first. */
ssize_t mn_tls_read(struct mn_tls *tls, const struct iovec *places, size_t count) {
    tls->is_broken |= !enter();
    tls->is_drained = false;
    size_t total = 0;
    if (shake_hands(tls))
        for (size_t i = 0; i < count && fill(tls, places[i], &total);) i++;
    leave();
    release_if_empty(&tls->in);
    return tls->is_broken && total == 0 ? -1 : (ssize_t)total;
}

bool mn_tls_has_read_ahead(const struct mn_tls *tls) {
    bool has_more = tls->is_broken || tls->in.start < tls->in.end;
    if (enter()) has_more |= SSL_pending(tls->ssl) > 0;
    leave();
    return has_more;
}
