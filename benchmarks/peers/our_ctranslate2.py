"""What `translate` runs on a CTranslate2 export, with sentence splitting and protected spans."""

from protocol import serve, translation_works

from keras_transformer_runtime.ctranslate2_translator import CTranslate2Translator


def decoding(job):
    return translation_works(job, CTranslate2Translator(f"{job.folder}/ctranslate2").translate)


serve(decoding=decoding)
