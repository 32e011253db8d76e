# Tags entities in Chinese resumes, given as one character per line in BMES (Zhang and Yang, 2018; no licence is stated).
#
#   snakemake --cores 2 --configfile config/examples/resume-ner.yaml

datasets:
  resume:
    format: bmes
    leaks: warn  # trains on the whole published train split; each score is also shown without the leaks
    splits:
      train:
        url: https://raw.githubusercontent.com/jiesutd/LatticeLSTM/24d17f4270f11d2f75046789d8b67eaa2b907dce/ResumeNER/train.char.bmes
        sha256: 93b9bb0be5dd4730121587f9dc1378de3fbbe55cba1c575edec271f822c27be7
      validation:
        url: https://raw.githubusercontent.com/jiesutd/LatticeLSTM/24d17f4270f11d2f75046789d8b67eaa2b907dce/ResumeNER/dev.char.bmes
        sha256: 1b0d67153e6e8543e9444936ed1b107bd843078c282533898085e1a9aa293952
      test:
        url: https://raw.githubusercontent.com/jiesutd/LatticeLSTM/24d17f4270f11d2f75046789d8b67eaa2b907dce/ResumeNER/test.char.bmes
        sha256: c4a9f42622819a4b59f66e184d446ebfa89b2f1dbba06e11d70675e59fe7e79b

runs:
  resume:
    model: {name: google-bert/bert-base-chinese}
    task: {kind: ner, decode_type: crf}
    data: {datasets: [resume]}
    batching: {global_batch_size: 16, cutoff_len: 256}
    # 100 steps are under half an epoch, and take minutes on two CPU cores. With a GPU, use `epochs: 3`.
    training: {max_steps: 100, learning_rate: 1e-4, head_learning_rate: 3e-3}
