// Holds one permit of a cap of 2 across a fork, and exits with it. It aborts if it or its child sees anything wrong.

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fleetcap.h"

static void expect(int is_right) {
    if (!is_right) {
        abort();
    }
}

static int is_lost(fleetcap_handle permit) {
    double lost;
    expect(fleetcap_get_number(permit, "is_lost", &lost) == FLEETCAP_OK);
    return lost == 1;
}

int main(void) {
    fleetcap_handle client, bulkhead, queue, held, watch, other, result;
    const fleetcap_pair settings[] = {{"max_wait", "1"}};
    expect(fleetcap_client_new(NULL, 0, &client) == FLEETCAP_OK && fleetcap_queue_new(&queue) == FLEETCAP_OK);
    expect(fleetcap_bulkhead_new(client, "vendor", settings, 1, &bulkhead) == FLEETCAP_OK);
    expect(fleetcap_wait_for_lease(bulkhead, 0, 0, &result) == FLEETCAP_OK);
    expect(fleetcap_acquire(bulkhead, NULL, 0, 0, 0, &held) == FLEETCAP_OK);
    expect(fleetcap_wait_for_loss(held, queue, 1, &watch) == FLEETCAP_PENDING);

    pid_t child = fork();
    if (child == 0) {
        alarm(50);
        expect(is_lost(held) && fleetcap_task_poll(watch, &result) == FLEETCAP_FAILED);
        expect(fleetcap_free(watch) == FLEETCAP_OK && fleetcap_release(held, FLEETCAP_COMPLETED, NULL) == FLEETCAP_OK);
        expect(fleetcap_wait_for_lease(bulkhead, 0, 0, &result) == FLEETCAP_OK);
        expect(fleetcap_acquire(bulkhead, NULL, 0, 0, 0, &other) == FLEETCAP_OK && !is_lost(other));
        expect(fleetcap_acquire(bulkhead, NULL, 0, 0, 0, &result) == FLEETCAP_REFUSED);
        expect(fleetcap_release(other, FLEETCAP_COMPLETED, NULL) == FLEETCAP_OK);
        return 0;
    }
    int status;
    expect(waitpid(child, &status, 0) == child && status == 0);
    expect(!is_lost(held) && fleetcap_task_poll(watch, &result) == FLEETCAP_PENDING);
    return 0;
}
