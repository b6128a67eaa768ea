"""CuPy programs whose arrays keep changing size. Each gives numbers to compare between pools."""

import random


def _volume(shape):
    """Smooth blobs, and the same on every run."""
    import cupy

    z, y, x = (cupy.arange(length, dtype="f4") for length in shape)
    return cupy.sin(z / 9)[:, None, None] * cupy.cos(y / 7)[:, None] * cupy.sin(x / 11)


def _shapes(count, least, most):
    choose = random.Random(count)
    return [tuple(choose.randrange(least, most) for _ in range(3)) for _ in range(count)]


def filters():
    import cupy
    from cupyx.scipy import ndimage

    results = []
    for shape in _shapes(10, 200, 460):
        smooth = ndimage.gaussian_filter(_volume(shape), 2)
        edges = cupy.hypot(ndimage.sobel(smooth, 0), ndimage.sobel(smooth, 1))
        mask = ndimage.maximum_filter(edges, 3) > edges.mean()
        results.append(cupy.where(mask, smooth, edges).sum(dtype="f8"))
    return [float(each) for each in results]


def fft_convolution():
    from cupyx.scipy import signal

    kernel = abs(_volume((9, 9, 9)))
    results = [
        abs(signal.fftconvolve(_volume(s), kernel, "same")).sum(dtype="f8") for s in _shapes(6, 250, 480) * 2
    ]
    return [float(each) for each in results]


def sparse_solver():
    import cupy
    from cupyx.scipy import sparse
    from cupyx.scipy.sparse import linalg

    results = []
    for side in (1200, 700, 1700, 1000):
        line = sparse.diags(
            [cupy.full(side - abs(k), v) for k, v in ((-1, -1.0), (0, 2.1), (1, -1.0))], [-1, 0, 1]
        )
        identity = sparse.identity(side)
        laplacian = sparse.kron(line, identity, "csr") + sparse.kron(identity, line, "csr")
        solution, _ = linalg.cg(laplacian, cupy.ones(side * side), maxiter=60)
        results.append(float(solution.sum()))
    return results


PROGRAMS = {"3-D filters": filters, "FFT convolution": fft_convolution, "sparse solver": sparse_solver}
