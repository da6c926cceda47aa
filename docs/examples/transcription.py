"""Transcribes clips of different lengths with wav2vec2, whose group norm would otherwise see the padding.

Usage: transcription.py [clip.wav ...], for mono files with 16 bits at 16 kHz. Without any, it makes up sounds.
"""

import sys
import wave

import torch
from transformers import AutoProcessor, Wav2Vec2ForCTC

import torch_ragged as nested

NAME, RATE = "facebook/wav2vec2-base-960h", 16_000


def read(path: str) -> torch.Tensor:
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
            raise ValueError(f"{path} must be mono, with 16 bits at {RATE} Hz.")
        return torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 2**15


def hum(seconds: float) -> torch.Tensor:
    time = torch.arange(int(seconds * RATE)) / RATE
    return sum((time * 800 * n).sin() / n for n in range(1, 12)) * (time * 9).sin().relu() + torch.randn(len(time)) / 50


def main(paths: list[str]) -> None:
    torch.manual_seed(0)
    processor, model = AutoProcessor.from_pretrained(NAME), Wav2Vec2ForCTC.from_pretrained(NAME)
    clips = [read(path) for path in paths] or [hum(seconds) for seconds in (0.6, 2.5, 1.1)]
    clips = [processor(clip, sampling_rate=RATE, return_tensors="pt").input_values[0] for clip in clips]
    batch = nested.nested_tensor(clips)
    with torch.no_grad():
        ragged = nested.per_item(model)(batch).logits
        padded = model(batch.to_padded_tensor(0)).logits
        alone = [model(clip[None]).logits[0] for clip in clips]
    for ours, theirs, expected in zip(ragged.unbind(), padded, alone, strict=True):
        errors = [(logits[: len(expected)] - expected).abs().max().item() for logits in (ours, theirs)]
        print(
            f"{processor.decode(ours.argmax(1))!r}: off by {errors[0]:.1e} from the clip alone; padded {errors[1]:.1e}"
        )
        torch.testing.assert_close(ours, expected, atol=2e-2, rtol=0)


if __name__ == "__main__":
    main(sys.argv[1:])
