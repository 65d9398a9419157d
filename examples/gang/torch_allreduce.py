"""A torch.distributed process group that lives as long as its gang."""

import teamster as tm


def join():
    import torch.distributed

    torch.distributed.init_process_group("gloo")  # finds the others through RANK, WORLD_SIZE and MASTER_ADDR


def add_up(factor):
    import torch.distributed

    total = torch.tensor([(tm.context().rank + 1) * factor])
    torch.distributed.all_reduce(total)
    return total.item()


def leave():
    import torch.distributed

    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with tm.Cluster() as cluster, cluster.gang(4, memory="1GB") as gang:
        print("nodes:", *gang.hosts)
        gang.run(join)
        for factor in (1, 100):
            print(gang.run(add_up, factor))
        gang.run(leave)
