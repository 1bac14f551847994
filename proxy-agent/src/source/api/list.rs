//! Decoding a list while it arrives, so that only one item's text is in memory at a time.
//!
//! Pages would bound the memory too, but many servers read each page from etcd, not from their cache.

use std::pin::Pin;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, BytesMut};
use futures::{AsyncBufRead, AsyncBufReadExt};
use kube::core::ListMeta;
use serde::de::{DeserializeOwned, IgnoredAny};

/// Calls `visit` for each item, and returns the list's version. A list that is cut short fails.
pub async fn read<T: DeserializeOwned>(
    body: impl AsyncBufRead,
    mut visit: impl FnMut(T),
) -> Result<String> {
    let mut json = Json {
        body: Box::pin(body),
        text: BytesMut::new(),
    };
    let mut version = None;
    json.expect(b'{').await?;
    while json.has_more(b'}').await? {
        let field: String = json.value().await?;
        json.expect(b':').await?;
        match field.as_str() {
            "metadata" => version = json.value::<ListMeta>().await?.resource_version,
            "items" if json.skip(b'[').await? => {
                while json.has_more(b']').await? {
                    visit(json.value().await?);
                }
            }
            _ => drop(json.value::<IgnoredAny>().await?),
        }
    }
    version.context("the list has no resourceVersion")
}

/// Reads the outer punctuation itself, and leaves each value to serde.
struct Json<B> {
    body: Pin<Box<B>>,
    /// Received, and not read yet.
    text: BytesMut,
}

impl<B: AsyncBufRead> Json<B> {
    async fn value<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            let mut values = serde_json::Deserializer::from_slice(&self.text).into_iter();
            match values.next() {
                Some(Ok(value)) => {
                    self.text.advance(values.byte_offset());
                    return Ok(value);
                }
                Some(Err(error)) if !error.is_eof() => return Err(error.into()),
                _ => self.receive().await?,
            }
        }
    }

    /// Passes the comma before the next member, or else the bracket that ends them.
    async fn has_more(&mut self, end: u8) -> Result<bool> {
        Ok(self.skip(b',').await? || !self.skip(end).await?)
    }

    async fn expect(&mut self, mark: u8) -> Result<()> {
        ensure!(self.skip(mark).await?, "the answer is not a list in JSON");
        Ok(())
    }

    /// Passes `mark` if it comes next.
    async fn skip(&mut self, mark: u8) -> Result<bool> {
        loop {
            match self.text.first() {
                None => self.receive().await?,
                Some(byte) if byte.is_ascii_whitespace() => self.text.advance(1),
                Some(&byte) => {
                    self.text.advance((byte == mark).into());
                    return Ok(byte == mark);
                }
            }
        }
    }

    /// Doubles the text at least, so that a large value is not tried again for every packet.
    async fn receive(&mut self) -> Result<()> {
        let before = self.text.len();
        while self.text.len() <= 2 * before {
            let chunk = self.body.fill_buf().await?;
            match chunk.len() {
                0 if self.text.len() == before => bail!("the list is cut short"),
                0 => break,
                len => {
                    self.text.extend_from_slice(chunk);
                    self.body.consume_unpin(len);
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures::io::BufReader;
    use serde_json::{Value, json};

    use super::*;

    const LIST: &str = r#" {"kind": "List", "items": [{"a": "]},\"é"} , {"b": [1, {}]}],
        "metadata": {"resourceVersion": "7"}}"#;

    async fn read_in_chunks(text: &[u8], size: usize) -> Result<(String, Vec<Value>)> {
        let mut items = Vec::new();
        let body = BufReader::with_capacity(size, text);
        Ok((read(body, |item| items.push(item)).await?, items))
    }

    #[tokio::test]
    async fn a_list_reads_the_same_however_it_is_split() {
        let items = vec![json!({"a": "]},\"é"}), json!({"b": [1, {}]})];
        for size in 1..=LIST.len() {
            let read = read_in_chunks(LIST.as_bytes(), size).await.unwrap();
            assert_eq!(read, ("7".to_owned(), items.clone()));
        }
    }

    #[tokio::test]
    async fn a_list_that_is_cut_anywhere_fails() {
        for len in 0..LIST.len() {
            let cut = &LIST.as_bytes()[..len];
            assert!(read_in_chunks(cut, 8).await.is_err(), "{len}");
        }
    }

    #[tokio::test]
    async fn items_may_be_empty_or_null() {
        for items in ["[]", "null"] {
            let list = format!(r#"{{"metadata":{{"resourceVersion":"7"}},"items":{items}}}"#);
            assert!(
                read_in_chunks(list.as_bytes(), 3)
                    .await
                    .unwrap()
                    .1
                    .is_empty()
            );
        }
    }
}
