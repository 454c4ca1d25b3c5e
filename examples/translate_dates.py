"""Translation with your own `fit`: dates in English words become ISO dates.

Baseline: the chrF of leaving the text as it is.
"""

import datetime
import random
import tempfile

import keras
import sacrebleu

import keras_transformer as kt

STYLES = ("%d %B %Y", "%B %d, %Y", "%A, %d %b %Y")


def main(steps: int = 700) -> tuple[float, float]:
    keras.utils.set_random_seed(0)
    days = random.sample(range(20_000), 6000)
    dates = [datetime.date(1970, 1, 1) + datetime.timedelta(day) for day in days]
    pairs = [(date.strftime(random.choice(STYLES)), date.isoformat()) for date in dates]
    test, validation, training = pairs[:200], pairs[200:300], pairs[300:]

    tokenizer = kt.Tokenizer.train([text for pair in training for text in pair], 330)
    model = kt.Transformer.from_preset(
        "tiny", tokenizer.vocabulary_size, num_layers=2, hidden_dim=64, dropout=0.0
    )
    schedule = kt.TransformerSchedule(
        64, 100, peak_learning_rate=0.006, total_steps=steps, cooldown_steps=steps // 2
    )
    model.compile(keras.optimizers.Adam(schedule, beta_2=0.98))

    folder = tempfile.mkdtemp()  # With a fixed folder, running this again would resume.
    checkpoints = kt.callbacks.Checkpoints(f"{folder}/checkpoints", every=200)
    start = checkpoints.restore(model)
    data = kt.translation_dataset(
        training, tokenizer, batch_tokens=600, start_step=start, steps=steps
    )
    monitors = [
        kt.callbacks.TensorBoard(f"{folder}/logs"),
        kt.callbacks.Bleu(validation, tokenizer, every=200, log_dir=f"{folder}/logs"),
    ]
    model.fit(data, callbacks=[checkpoints, *monitors], shuffle=False, verbose=2)

    translator = kt.Translator(model, tokenizer)
    sources, references = zip(*test, strict=True)
    print(sources[0], "->", translator.translate(sources[:1])[0])
    score = translator.evaluate(sources, references).chrf
    baseline = sacrebleu.corpus_chrf(sources, [references]).score
    print(f"chrF on unseen dates: {score:.1f}. Copying the source: {baseline:.1f}.")
    return score, baseline


if __name__ == "__main__":
    main()
