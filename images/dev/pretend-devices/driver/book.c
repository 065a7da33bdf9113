// `book UUID` holds memory on a pretend GPU until its input ends.
// Each line of input is the MiB to hold from then on, and is answered with `booked` or `refused`.
#include <stdio.h>
#include <string.h>

#include "ledger.h"

int main(int argc, char **argv) {
    static struct gpu gpus[MAX_GPUS];
    int count = open_gpus(gpus);
    for (int index = 0; argc == 2 && index < count; index++) {
        if (strcmp(gpus[index].uuid, argv[1]) != 0) continue;
        for (long size; scanf("%ld", &size) == 1; fflush(stdout)) {
            puts(book(&gpus[index], size) ? "booked" : "refused");
        }
        return 0;
    }
    fputs("give the UUID of a pretend GPU\n", stderr);
    return 2;
}
