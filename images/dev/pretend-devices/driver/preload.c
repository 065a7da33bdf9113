// Loaded into every process of a container that has pretend GPUs. It books memory for the processes in which
// llama.cpp and Ollama hold a model, and gives vLLM's plugin the functions to book for itself.
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ledger.h"

enum { MIB = 1 << 20, DEFAULT_MODEL_MIB = 512 };

static struct gpu gpus[MAX_GPUS];

// Opens the container's GPUs at the first call, and returns their number.
static int gpu_count(void) {
    static int count;
    return count = count ?: open_gpus(gpus);
}

// Returns the size of the container's first GPU, in MiB.
long pretend_gpu_size(void) { return gpu_count() ? gpus[0].size : 0; }

// Returns the MiB that other processes hold on the container's first GPU.
long pretend_gpu_used_by_others(void) { return gpu_count() ? used_by_others(&gpus[0], NULL) : 0; }

// Makes this process hold `size` MiB on each of the container's GPUs. Returns 0 if that does not fit.
int pretend_gpu_book(long size) {
    for (int index = 0; index < gpu_count(); index++) {
        if (!book(&gpus[index], size)) return 0;
    }
    return 1;
}

static int has_argument(char **argv, const char *wanted) {
    while (*++argv) {
        if (strcmp(*argv, wanted) == 0) return 1;
    }
    return 0;
}

// Returns whether the command line is that of a process that loads a model.
// llama.cpp's router and Ollama's server hold no model themselves, and start such a process for it.
static int loads_model(char **argv) {
    const char *program = basename(argv[0]);
    if (strcmp(program, "llama-server") == 0) {
        return !has_argument(argv, "--models-preset") && has_argument(argv, "--model");
    }
    return strcmp(program, "ollama") == 0 && has_argument(argv, "runner") && has_argument(argv, "--model");
}

// Returns the MiB that the model pretends to need: PRETEND_MODEL_MIB, or else all of the pod's share.
static long model_size(void) {
    const char *size = getenv("PRETEND_MODEL_MIB"), *share = getenv("ROUNDHOUSE_SHARE");
    return size ? atol(size) : share ? atol(share) / MIB : DEFAULT_MODEL_MIB;
}

// glibc calls this before main, with main's arguments.
__attribute__((constructor)) static void book_for_model(int argc, char **argv) {
    if (argc > 0 && loads_model(argv) && !pretend_gpu_book(model_size())) _exit(1);
}
