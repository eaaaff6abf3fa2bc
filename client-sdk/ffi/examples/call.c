// Makes one call under a permit of the limit that is named on the command line.

#include <stdio.h>
#include <stdlib.h>

#include "fleetcap.h"

static fleetcap_status check(fleetcap_status status) {
    if (status < 0) {
        fprintf(stderr, "%s\n", fleetcap_last_error());
        exit(1);
    }
    return status;
}

int main(int argc, char **argv) {
    if (argc != 2 || fleetcap_abi_version() < FLEETCAP_ABI_VERSION) {
        fprintf(stderr, "usage: call LIMIT, with a library that is as new as its header\n");
        return 1;
    }
    // With no settings, the client finds its servers in FLEETCAP_SERVER.
    fleetcap_handle client, bulkhead, result;
    const fleetcap_pair settings[] = {{"max_wait", "2"}};
    check(fleetcap_client_new(NULL, 0, &client));
    check(fleetcap_bulkhead_new(client, argv[1], settings, 1, &bulkhead));

    // With no queue for a task's token, it blocks.
    if (check(fleetcap_acquire(bulkhead, NULL, 0, 0, 0, &result)) == FLEETCAP_REFUSED) {
        char reason[32];
        size_t length;
        check(fleetcap_get_text(result, "reason", reason, sizeof reason, &length));
        check(fleetcap_free(result));
        printf("refused: %s\n", reason);
        return 75;
    }
    double is_lost = 0;
    for (int step = 1; step <= 3 && !is_lost; step++) {
        printf("step %d of the call\n", step);
        check(fleetcap_get_number(result, "is_lost", &is_lost));
    }
    check(fleetcap_release(result, is_lost ? FLEETCAP_LEASE_LOST : FLEETCAP_COMPLETED, NULL));
    return 0; // Exiting hands the pod's permits back.
}
