"""Languages by their codes and their names."""

from glisk.errors import InputError

# ISO 639-1, and Whisper's own codes where that has none or another.
LISTED = """
    af Afrikaans, am Amharic, ar Arabic, as Assamese, az Azerbaijani, ba Bashkir, be Belarusian,
    bg Bulgarian, bn Bengali, bo Tibetan, br Breton, bs Bosnian, ca Catalan, cs Czech, cy Welsh,
    da Danish, de German, el Greek, en English, es Spanish, et Estonian, eu Basque, fa Persian,
    fi Finnish, fo Faroese, fr French, gl Galician, gu Gujarati, ha Hausa, haw Hawaiian, he Hebrew,
    hi Hindi, hr Croatian, ht Haitian Creole, hu Hungarian, hy Armenian, id Indonesian,
    is Icelandic, it Italian, ja Japanese, jw Javanese, ka Georgian, kk Kazakh, km Khmer,
    kn Kannada, ko Korean, la Latin, lb Luxembourgish, ln Lingala, lo Lao, lt Lithuanian,
    lv Latvian, mg Malagasy, mi Maori, mk Macedonian, ml Malayalam, mn Mongolian, mr Marathi,
    ms Malay, mt Maltese, my Myanmar, ne Nepali, nl Dutch, nn Nynorsk, no Norwegian, oc Occitan,
    pa Punjabi, pl Polish, ps Pashto, pt Portuguese, ro Romanian, ru Russian, sa Sanskrit,
    sd Sindhi, si Sinhala, sk Slovak, sl Slovenian, sn Shona, so Somali, sq Albanian, sr Serbian,
    su Sundanese, sv Swedish, sw Swahili, ta Tamil, te Telugu, tg Tajik, th Thai, tk Turkmen,
    tl Tagalog, tr Turkish, tt Tatar, uk Ukrainian, ur Urdu, uz Uzbek, vi Vietnamese, yi Yiddish,
    yo Yoruba, yue Cantonese, zh Chinese
"""
NAMES = dict(entry.strip().split(" ", 1) for entry in LISTED.split(","))
ALIASES = {"jv": "jw", "nb": "no", "iw": "he", "fil": "tl", "filipino": "tl", "burmese": "my"}
CODES = {name.lower(): code for code, name in NAMES.items()} | ALIASES
UNSPACED = {"bo", "ja", "km", "lo", "my", "th", "yue", "zh"}  # No spaces stand between words.


def code_of(language: str) -> str:
    """Takes a code, a tag like en-GB, or an English name."""
    key = language.strip().lower().replace("_", "-").partition("-")[0]
    code = CODES.get(key, key)
    if code not in NAMES:
        raise InputError(f"the language {language!r:.40} is not known; give a code like en or de")
    return code
