#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "ledger.h"

static void fail(const char *what) {
    perror(what);
    _exit(1);
}

static int is_ledger(const struct dirent *entry) { return strncmp(entry->d_name, "GPU-", 4) == 0; }

// Returns the whole ledger as a string, which the caller frees.
static char *read_ledger(const struct gpu *gpu) {
    off_t length = lseek(gpu->ledger, 0, SEEK_END);
    char *text = calloc(length + 1, 1);
    if (!text || pread(gpu->ledger, text, length, 0) != length) fail(gpu->uuid);
    return text;
}

// Runs an fcntl command on the byte at `offset`. For F_GETLK, it returns the type of another process's lock.
static int lock_byte(const struct gpu *gpu, int command, int type, off_t offset) {
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1};
    if (fcntl(gpu->ledger, command, &lock) != 0) fail(gpu->uuid);
    return lock.l_type;
}

int open_gpus(struct gpu gpus[MAX_GPUS]) {
    const char *folder = getenv("PRETEND_GPU_LEDGERS") ?: "/dev/pretend-gpus";
    struct dirent **entries;
    int found = scandir(folder, &entries, is_ledger, alphasort), count = 0;
    for (; count < found && count < MAX_GPUS; count++) {
        struct gpu *gpu = &gpus[count];
        char path[4096];
        strcpy(gpu->uuid, entries[count]->d_name);
        snprintf(path, sizeof path, "%s/%s", folder, gpu->uuid);
        gpu->ledger = open(path, O_RDWR | O_APPEND | O_CLOEXEC);
        if (gpu->ledger < 0) fail(path);
        char *text = read_ledger(gpu);
        gpu->size = atol(text);
        gpu->own_line = 0;
        free(text);
    }
    return count;
}

// Does what used_by_others does, for a caller that has locked the ledger.
static long sum_bookings(const struct gpu *gpu, void (*visit)(const struct gpu *, long, const char *)) {
    char *text = read_ledger(gpu), owner[512];
    long used = 0, size;
    for (char *rest = text, *line; (line = strsep(&rest, "\n"));) {
        if (sscanf(line, "booked %ld %*d %511s", &size, owner) != 2) continue;
        if (lock_byte(gpu, F_GETLK, F_WRLCK, line - text) == F_UNLCK) continue;
        used += size;
        if (visit) visit(gpu, size, owner);
    }
    free(text);
    return used;
}

long used_by_others(const struct gpu *gpu, void (*visit)(const struct gpu *, long, const char *)) {
    flock(gpu->ledger, LOCK_SH);
    long used = sum_bookings(gpu, visit);
    flock(gpu->ledger, LOCK_UN);
    return used;
}

int book(struct gpu *gpu, long size) {
    flock(gpu->ledger, LOCK_EX);
    long others = sum_bookings(gpu, NULL);
    int fits = others + size <= gpu->size;
    off_t line = lseek(gpu->ledger, 0, SEEK_END);
    const char *owner = getenv("PRETEND_GPU_OWNER") ?: "unknown";
    dprintf(gpu->ledger, "%s %ld %ld %s\n", fits ? "booked" : "refused", size, others + size, owner);
    if (fits) {
        lock_byte(gpu, F_SETLK, F_WRLCK, line);
        if (gpu->own_line) lock_byte(gpu, F_SETLK, F_UNLCK, gpu->own_line);
        gpu->own_line = line;
    } else {
        fprintf(stderr, "CUDA error: out of memory (the pretend %s has %ld MiB free, not %ld)\n", gpu->uuid,
                gpu->size - others, size);
    }
    flock(gpu->ledger, LOCK_UN);
    return fits;
}
