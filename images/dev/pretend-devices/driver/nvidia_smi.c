// The part of nvidia-smi that Roundhouse uses: --query-gpu and --query-compute-apps, as CSV without header
// and units. The exit statuses are those of the real program.
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>

#include "ledger.h"

enum { INVALID_ARGUMENT = 2, NOT_FOUND = 6 };

static struct gpu gpus[MAX_GPUS];
static const char *fields; // the names in the query, separated by commas

// Prints the queried fields of a GPU, or of one process on it. `used` is the memory of that GPU or process.
static void print_row(const struct gpu *gpu, long used, const char *process) {
    for (char *rest = strdupa(fields), *field; (field = strsep(&rest, ","));) {
        if (!strcmp(field, "uuid") || !strcmp(field, "gpu_uuid")) printf("%s", gpu->uuid);
        else if (!strcmp(field, "index")) printf("%td", gpu - gpus);
        else if (!strcmp(field, "name")) printf("Pretend GPU");
        else if (!strcmp(field, "memory.total")) printf("%ld", gpu->size);
        else if (!strcmp(field, "memory.free")) printf("%ld", gpu->size - used);
        else if (!strcmp(field, "memory.reserved")) printf("0");
        else if (!strcmp(field, "memory.used") || !strcmp(field, "used_gpu_memory")) printf("%ld", used);
        else if (!strcmp(field, "process_name")) printf("%s", process);
        else printf("[N/A]");
        printf(rest ? ", " : "\n");
    }
}

// Returns what follows `prefix` in the first argument that starts with it, or null.
static const char *option(char **argv, const char *prefix) {
    for (; *argv; argv++) {
        if (strncmp(*argv, prefix, strlen(prefix)) == 0) return *argv + strlen(prefix);
    }
    return NULL;
}

int main(int argc, char **argv) {
    const char *process_fields = option(argv, "--query-compute-apps=");
    fields = process_fields ?: option(argv, "--query-gpu=");
    if (argc != 3 || !fields || !option(argv, "--format=csv,noheader,nounits")) {
        puts("The pretend nvidia-smi takes --query-gpu=FIELDS or --query-compute-apps=FIELDS, "
             "and --format=csv,noheader,nounits");
        return INVALID_ARGUMENT;
    }
    int count = open_gpus(gpus);
    if (count == 0) {
        puts("No devices were found");
        return NOT_FOUND;
    }
    for (struct gpu *gpu = gpus; gpu < gpus + count; gpu++) {
        if (process_fields) used_by_others(gpu, print_row);
        else print_row(gpu, used_by_others(gpu, NULL), "[N/A]");
    }
    return 0;
}
