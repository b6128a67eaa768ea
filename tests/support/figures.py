import gpunb

MiB, GiB = 1 << 20, 1 << 30


def pool(device, name="default"):
    (found,) = [row for row in gpunb.status().pools if (row.device, row.name) == (device, name)]
    return found


def device(name):
    (found,) = [row for row in gpunb.status().devices if row.device == name]
    return found
