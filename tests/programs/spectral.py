"""Decaying two-dimensional turbulence, in vorticity form."""

import numpy as np
from numpy.fft import fftfreq, irfft2, rfft2, rfftfreq

n, viscosity, dt = 32, 1e-3, 0.01
kx, ky = fftfreq(n, 1 / n)[:, None], rfftfreq(n, 1 / n)[None, :]
k2 = kx**2 + ky**2
k2[0, 0] = 1
keep = (abs(kx) < n / 3) & (abs(ky) < n / 3)
w = rfft2(np.random.default_rng(1).standard_normal((n, n))) * keep


def tendency(w):
    psi = w / k2
    u, v = irfft2(1j * ky * psi), irfft2(-1j * kx * psi)
    return -rfft2(u * irfft2(1j * kx * w) + v * irfft2(1j * ky * w)) * keep - viscosity * k2 * w


for _ in range(5):
    w = w + dt * tendency(w + dt / 2 * tendency(w))
shells = np.rint(np.sqrt(k2)).astype(int)
spectrum = np.bincount(shells.ravel(), (abs(w) ** 2 / k2).ravel())
print(f"enstrophy {np.mean(irfft2(w) ** 2):.8f}", np.round(spectrum[:6] / n**4, 7))
