//! Reads JSON into a type without ever failing.
//!
//! A list or a watch holds other people's objects, and a manifest has not been validated yet. One odd field in one of
//! them must not hide all the others, and serde's own reader would give up there.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, IntoDeserializer, Visitor};
use serde::forward_to_deserialize_any;
use serde_json::{Error, Value};

use crate::{ObjectMeta, Readable};

/// Reads JSON as a `T`.
///
/// A field that is absent or null gets its default, and a null in a map is left out. A value of the wrong type reads
/// as the empty value of the right one: `false`, zero, `""`, or an empty list or map.
pub fn read<T: Readable>(json: &Value) -> T {
    T::deserialize(Lenient(json)).unwrap_or_default()
}

/// Reads only the `metadata` of an object.
pub fn read_metadata(object: &Value) -> ObjectMeta {
    read(&object["metadata"])
}

/// Reads only the `spec` of an object.
pub fn read_spec<T: Readable>(object: &Value) -> T {
    read(&object["spec"])
}

/// Reads only the `status` of an object.
pub fn read_status<T: Readable>(object: &Value) -> T {
    read(&object["status"])
}

/// A deserializer that answers each request with a value of the requested type. It does so for the types that this
/// crate's fields have: `bool`, `i64`, `u64`, `String`, `Option`, `Vec`, maps, structs, and enums without data.
struct Lenient<'a>(&'a Value);

impl<'de> IntoDeserializer<'de, Error> for Lenient<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Lenient<'de> {
    type Error = Error;

    /// Passes the JSON on as it is, so that a `Value` keeps its nulls.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.0.deserialize_any(visitor)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(self.0.as_bool().unwrap_or_default())
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_i64(self.0.as_i64().unwrap_or_default())
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_u64(self.0.as_u64().unwrap_or_default())
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_borrowed_str(self.0.as_str().unwrap_or_default())
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let items = self.0.as_array().into_iter().flatten();
        visitor.visit_seq(SeqDeserializer::new(items.map(Lenient)))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let entries = self.0.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        visitor.visit_map(MapDeserializer::new(entries.map(|(key, value)| (key.as_str(), Lenient(value)))))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_map(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _name: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    /// Reads the name of a variant. Each enum needs a variant with `#[serde(other)]` for the names that it lacks.
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_enum(self.0.as_str().unwrap_or_default().into_deserializer())
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        i8 i16 i32 u8 u16 u32 f32 f64 char str bytes byte_buf unit unit_struct tuple tuple_struct identifier
    }
}
