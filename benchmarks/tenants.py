"""Two tenants of equal weight, one offering 20 times the other's load: python -m benchmarks.tenants

The peak is measured before and after, by a closed loop. The light tenant asks for a share of it, with random arrivals.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path
from statistics import fmean, median

from benchmarks.capped import capped_cluster, peak_mib
from benchmarks.overload import OUTPUT_TOKENS, Load, closed_loop
from benchmarks.streams import session
from tests.processes import Baton

TENANTS = "tenants: {light: {keys: light}, heavy: {keys: heavy}}"


async def compete(server: Baton, rate: float, seconds: float) -> float:
    """Takes the light tenant's requests per second. Returns the tokens per second of both."""
    async with session(server.url, "light") as light_http, session(server.url, "heavy") as heavy_http:
        light, heavy = Load(light_http), Load(heavy_http)

        def warm() -> bool:
            return sum(bool(stream.times) for stream in heavy.streams + light.streams) > 128

        speeds = await asyncio.gather(
            light.throughput([light.arrivals(rate)], warm, seconds),
            heavy.throughput([heavy.arrivals(20 * rate)], warm, seconds),
        )
    for name, load, speed in zip(("light", "heavy"), (light, heavy), speeds, strict=True):
        asked, refused = len(load.streams), sum(stream.refused for stream in load.streams)
        waits = [stream.times[0] - stream.sent for stream in load.streams if stream.times]
        wait = f"{median(waits):.1f}" if waits else f"over {seconds:g}"
        print(f"{name}: asked for {asked * fmean(OUTPUT_TOKENS) / seconds:.0f} tokens/s and got {speed:.0f}; ", end="")
        print(f"{refused} of {asked} refused; median first token {wait} s", flush=True)
    return sum(speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.4, 0.8], help="of the peak, for the light one")
    parser.add_argument("--seconds", type=float, default=40, help="of each measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "tenants.yaml")).write_text(TENANTS)
        with capped_cluster("--tenants", file, key="light") as server:
            before = asyncio.run(closed_loop(server, 96, args.seconds))
            for share in args.shares:
                server.until_idle()
                total = asyncio.run(compete(server, share * before / fmean(OUTPUT_TOKENS), args.seconds))
                server.until_idle()
                peak = fmean([before, after := asyncio.run(closed_loop(server, 96, args.seconds))])
                print(f"At {share:.0%}: {total:.0f} tokens/s in all, which is {total / peak:.0%} of the peak")
                before = after
            print(f"The router's peak memory: {peak_mib(server):.0f} MiB")


if __name__ == "__main__":
    main()
