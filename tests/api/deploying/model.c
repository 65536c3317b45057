/* Runs the exported model "net" on the files in this folder, and writes its outputs there.
 * With an argument, it only loads that file of weights, and exits with the status. */
#include "net.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(test) ((test) ? (void)0 : (fprintf(stderr, "line %d\n", __LINE__), exit(99)))

static float image[1 * 3 * 12 * 12];
static int64_t ids[5];
static net_weights *weights;

struct outputs {
    float scores[5 * 10], flat[5 * 10], image[1 * 3 * 12 * 12], table[7 * 8];
    uint8_t positive[5 * 10];
};

static void transfer(const char *name, const char *mode, void *data, size_t bytes) {
    FILE *file = fopen(name, mode);
    REQUIRE(file && (*mode == 'r' ? fread(data, bytes, 1, file) : fwrite(data, bytes, 1, file)));
    fclose(file);
}

static int run(const net_weights *given, struct outputs *out) {
    return net_run(given, image, ids, out->scores, out->flat, out->image, out->table, out->positive);
}

static void *repeat(void *expected) {
    for (int n = 0; n < 50; n++) {
        struct outputs own;
        memset(&own, 0, sizeof own);
        REQUIRE(run(weights, &own) == METASCHEDULE_OK && !memcmp(&own, expected, sizeof own));
    }
    return NULL;
}

int main(int count, char **arguments) {
    static struct outputs out;
    pthread_t threads[3];
    if (count > 1) {
        int status;
        weights = (net_weights *)image;
        status = net_load(arguments[1], &weights);
        REQUIRE(!status || (!weights && run(weights, &out) == METASCHEDULE_NULL_POINTER));
        net_free(weights);
        return status;
    }
    REQUIRE(net_load(NULL, &weights) == METASCHEDULE_NULL_POINTER);
    REQUIRE(net_load("net.weights", NULL) == METASCHEDULE_NULL_POINTER);
    REQUIRE(net_load("net.weights", &weights) == METASCHEDULE_OK);
    transfer("image", "rb", image, sizeof image);
    ids[3] = 7;
    REQUIRE(run(weights, &out) == METASCHEDULE_BAD_INDEX);
    transfer("ids", "rb", ids, sizeof ids);
    REQUIRE(net_run(weights, image, ids, out.scores, out.flat, image, out.table, out.positive) ==
            METASCHEDULE_OVERLAP);
    REQUIRE(run(weights, &out) == METASCHEDULE_OK);
    for (int n = 0; n < 3; n++) REQUIRE(!pthread_create(&threads[n], NULL, repeat, &out));
    for (int n = 0; n < 3; n++) pthread_join(threads[n], NULL);
    transfer("outputs", "wb", &out, sizeof out);
    net_free(weights);
    return 0;
}
