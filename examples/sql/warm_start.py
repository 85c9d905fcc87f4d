"""Only the supervised stage on Spider. `train.py --data DIR --model OUT` trains it further."""

import argparse

import train

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, metavar="DIR")
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", default="80")
    args, rest = parser.parse_known_args()
    flags = ["--data", args.data, "--run", args.out, "--model", args.model, "--steps", args.steps]
    stage = ["--set", f"reference_steps={args.steps}", "--set", "learning_rate=1.7e-4"]
    train.main([*flags, "--reference", *stage, "--set", "minutes=null", *rest])
