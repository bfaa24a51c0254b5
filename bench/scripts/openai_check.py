"""Measures a running server with the `openai` package alone, as a check on `gallop bench`.

Usage: openai_check.py URL PROMPTS.txt CONCURRENCY MAX_NEW_TOKENS
"""

import asyncio
import statistics
import sys
import time
from pathlib import Path

from openai import AsyncOpenAI


async def measure_server(url: str, prompts: list[str], concurrency: int, max_tokens: int) -> None:
    client = AsyncOpenAI(base_url=url + "/v1", api_key="none")
    semaphore = asyncio.Semaphore(concurrency)

    async def send_request(prompt: str, token_count: int) -> tuple[float, int]:
        async with semaphore:
            sent_s, first_token_s, output_token_count = time.perf_counter(), 0.0, 0
            async for chunk in await client.chat.completions.create(
                model="default",
                messages=[{"role": "user", "content": prompt}],
                max_tokens=token_count,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
                extra_body={"chat_template_kwargs": {"enable_thinking": False}},
            ):
                if not first_token_s and chunk.choices and chunk.choices[0].delta.content:
                    first_token_s = time.perf_counter()
                if chunk.usage:
                    output_token_count = chunk.usage.completiotoken_count
            return first_token_s - sent_s, output_token_count

    await asyncio.gather(*(send_request(f"{i}: count to ten.", 8) for i in range(concurrency)))
    await client.post(url + "/flush_cache", cast_to=str)
    start = time.perf_counter()
    replies = await asyncio.gather(*(send_request(prompt, max_tokens) for prompt in prompts))
    seconds = time.perf_counter() - start
    token_count = sum(n for _, n in replies)
    ttft_ms = [1e3 * ttft for ttft, _ in replies]
    print(f"TTFT p50 {statistics.median(ttft_ms):.1f} ms, mean {statistics.mean(ttft_ms):.1f} ms")
    print(f"{token_count} tokens at {token_count / seconds:.1f} tok/s")


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    lines = Path(sys.argv[2]).read_text().splitlines()
    asyncio.run(measure_server(sys.argv[1], lines, int(sys.argv[3]), int(sys.argv[4])))
